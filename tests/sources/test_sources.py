import pickle
import shutil
import struct

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision

from w2s_torch import InputError
from w2s_torch.sources.builtin import Cifar10, Digits, FashionMnist, Mnist
from w2s_torch.sources.image_folder import ImageFolder
from w2s_torch.sources.text import TextFile
from w2s_torch.utils.serializable import InputRequirements

RAW_PIXELS = InputRequirements(view={"name": "pixels", "flatten": False})


@pytest.fixture(autouse=True)
def disable_downloads(monkeypatch):
    def fail_download(*args, **kwargs):
        raise RuntimeError("no route")

    for dataset_class in (torchvision.datasets.MNIST, torchvision.datasets.CIFAR10):
        monkeypatch.setattr(dataset_class, "download", fail_download)


def write_mnist(directory):
    """Write MNIST files in which every pixel equals the image's row index."""
    directory.mkdir(parents=True)
    for part, rows in (("train", np.arange(200)), ("t10k", np.arange(200, 250))):
        pixels = rows.astype(np.uint8).repeat(28 * 28).tobytes()
        header = struct.pack(">4i", 2051, len(rows), 28, 28)
        (directory / f"{part}-images-idx3-ubyte").write_bytes(header + pixels)
        labels = struct.pack(">2i", 2049, len(rows)) + (rows % 10).astype(np.uint8).tobytes()
        (directory / f"{part}-labels-idx1-ubyte").write_bytes(labels)


def test_digits_views_follow_input_requirements():
    data = Digits(m=50).load(InputRequirements(), RAW_PIXELS)
    assert data.clean.weak.shape == (100, 16) and data.pool.strong.shape == (50, 1, 8, 8)
    assert data.task.classes == tuple(range(10)) and len(data.test) == 600


@pytest.mark.parametrize("source", [Mnist, FashionMnist])
def test_mnist_uses_official_test_split(tmp_path, source):
    write_mnist(tmp_path / source.dataset_name / "raw")
    data = source(root=str(tmp_path), n=60, m=100, n_test=30).load(InputRequirements(), RAW_PIXELS)
    assert data.test.index.min() >= 200 > max(data.clean.index.max(), data.pool.index.max())
    for split in (data.clean, data.pool, data.test):
        np.testing.assert_allclose(split.strong[:][:, 0, 5, 5] * 255, split.index, atol=1e-3)
        np.testing.assert_allclose(split.weak[:][:, 0] * 255, split.index, atol=1e-2)
    assert (data.ground_truth.pool.numpy() == data.pool.index % 10).all()


def test_larger_pool_encodes_only_new_rows(tmp_path, models):
    write_mnist(tmp_path / "MNIST" / "raw")
    strong = {"name": str(models / "test_resnet"), "size": 32}
    runs = [
        Mnist(root=str(tmp_path), n=20, m=m, n_test=10, strong=strong).load() for m in (30, 45, 45)
    ]
    assert [data.metadata["encoded_rows"]["strong"] for data in runs] == [60, 15, 0]
    assert runs[0].test.strong[:].equal(runs[2].test.strong[:])


def test_cifar10_checks_integrity_and_keeps_channel_order(tmp_path, monkeypatch):
    directory = tmp_path / "cifar-10-batches-py"
    directory.mkdir()
    planes = np.tile(np.repeat(np.uint8([255, 0, 51]), 1024), (20, 1))
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        (directory / name).write_bytes(pickle.dumps({"data": planes, "labels": [0, 1] * 10}))
    (directory / "batches.meta").write_bytes(pickle.dumps({"label_names": ["a", "b"]}))
    source = Cifar10(root=str(tmp_path), n=20, m=30, n_test=10)
    with pytest.raises(InputError, match="Could not read"):  # these are not the published pickles
        source.read()
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    data = source.load(InputRequirements(), RAW_PIXELS)
    torch.testing.assert_close(data.pool.strong[:].mean((0, 2, 3)), torch.tensor([1, 0, 0.2]))
    assert data.metadata["duplicate_test_rows"] == 10


@pytest.mark.parametrize(("source", "file"), [(Mnist, "t10k-labels"), (Cifar10, "cifar-10-python")])
def test_download_error_names_file_and_data_root(tmp_path, source, file):
    with pytest.raises(InputError, match=rf"(?s)no route.*Fetch .*{file}.*data\.root"):
        source(root=str(tmp_path)).read()


def test_real_mnist_has_its_published_class_counts(real_data):
    raw = Mnist(root=str(real_data)).read()
    assert np.bincount(raw.arrays["label"][60_000:])[:3].tolist() == [980, 1135, 1032]
    assert raw.inputs.items.shape == (70_000, 28, 28)


def test_directory_names_are_labels_and_unlabeled_images_are_pool_rows(photos):
    (photos / "unlabeled").mkdir()
    (photos / "red" / "0.png").rename(photos / "unlabeled" / "0.PNG")
    (photos / "red" / "2.png").rename(photos / "2.png")
    for junk in ("Thumbs.db", ".DS_Store", "red/._4.png"):
        (photos / junk).write_bytes(b"junk")
    data = ImageFolder(root=photos, strong="pixels", n=15).load()
    assert data.task.classes == ("blue", "red") and "1 files are not images" in data.notes[0]
    assert set(data.ids[data.pool.index[data.ground_truth.pool < 0]]) == {
        "2.png",
        "unlabeled/0.PNG",
    }
    is_red = data.clean.strong[:].reshape(15, 3, -1).mean(2).argmax(1) == 0
    assert is_red.long().equal(data.clean_labels)


@pytest.mark.parametrize("held_out", ["test", "val"])
def test_directory_names_define_splits(photos, tmp_path, held_out):
    shutil.copytree(photos, tmp_path / "set" / "train")
    shutil.copytree(photos / "red", tmp_path / "set" / held_out / "red")
    data = ImageFolder(path=tmp_path / "set", strong="pixels", n=20).load()
    assert all(name.startswith(held_out) for name in data.ids[data.test.index])
    assert len(data.test) == data.metadata["duplicate_test_rows"] == 30


def test_image_table_supplies_weak_labels(photos, tmp_path):
    files = [f"{('red', 'blue')[row % 2]}\\{row}.png" for row in range(10)]
    pd.DataFrame({"file": files, "weak_label": [1, 0] * 5}).to_csv(tmp_path / "t.csv")
    data = ImageFolder(root=photos, table=tmp_path / "t.csv", strong="pixels").load()
    assert data.pool.teacher_probabilities.argmax(1).tolist() == [1, 0] * 5 and len(data.clean) == 0


def test_modified_image_is_reencoded_and_corrupt_image_raises(photos):
    source = ImageFolder(root=photos, strong="pixels", n=15)
    before = source.load(), source.compute_fingerprint()
    file = photos / "red" / "0.png"
    file.write_bytes(file.read_bytes() + b"\0")
    assert (
        source.load().metadata["encoded_rows"]["strong"] == 1
        and source.compute_fingerprint() != before[1]
    )
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(InputError, match=r"0\.png cannot be read"):
        source.load()


def test_tfidf_vocabulary_is_independent_of_pool_and_test_rows(reviews, tmp_path):
    texts = [f"{text} word{row}" for row, text in enumerate(reviews[0])]
    pd.DataFrame({"text": texts, "label": reviews[1]}).to_parquet(tmp_path / "t.parquet")
    small, large = (
        TextFile(path=tmp_path / "t.parquet", strong="tfidf", n=20, m=m).load() for m in (10, 40)
    )
    assert small.test.weak[:].equal(large.test.weak[:])
    assert not {f"word{row}" for row in large.test.index} & set(large.view["state"]["words"])
