"""Image directories, formats, bit depths and tables of encoded images."""

import io
import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from w2s_torch import InputError, LinearProbe, load_student
from w2s_torch.data.image_directories import annotate_by_directory
from w2s_torch.encoders import Images, Texts, encode
from w2s_torch.inference.inputs import read_inference_rows
from w2s_torch.solvers import Ridge
from w2s_torch.sources.image_folder import ImageFolder

TRAIN_ARGUMENTS = (
    *("data=image_folder", "data.strong.name=pixels", "data.strong.size=4", "data.n=16"),
    *("strong=ridge", "weak=ridge", "hydra.run.dir=run"),
)
RAMP = np.arange(256).reshape(16, 16)


def annotate_directories(directories, class_level=None):
    paths = [Path(directory, "0.png") for directory in directories]
    arrays = annotate_by_directory(paths, Path("photos"), class_level)
    return {name: values.tolist() for name, values in arrays.items()}


def encode_pixels(pixels, image_format="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format)
    return buffer.getvalue()


def encode_16_bit_rgb_png(pixels):
    """Write the PNG chunks directly, since Pillow cannot save 16-bit color."""
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(scanlines), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def decode_pixels(images):
    return np.stack(images.map_images(np.asarray)).astype(int)


@pytest.mark.parametrize(
    "splits",
    [
        {"Training": "train", "Testing": "test"},
        {"train": "train", "eval": "test"},
        {"training_set": "train", "Test Set": "test"},
        {"train": "train", "val": "train", "evaluation": "test"},
        {"train": "train", "eval": "train", "test": "test"},
    ],
    ids="-".join,
)
def test_split_directories_are_not_classes(splits):
    arrays = annotate_directories(f"{split}/{name}" for split in splits for name in ("cat", "dog"))
    assert arrays["label"] == ["cat", "dog"] * len(splits)
    assert arrays["split"] == np.repeat(list(splits.values()), 2).tolist()


@pytest.mark.parametrize(
    ("directories", "class_level"),
    [
        (["site_a/cat", "site_a/dog", "site_b/cat"], 2),
        (["pets/cat", "pets/dog", "pets/cat/kitten"], 2),
        (["train/day/cat", "train/night/dog", "test/night/cat"], 3),
        (["2025/may/cat", "2025/may/dog", "2026/june/cat"], 3),
    ],
)
def test_ambiguous_class_level_is_refused_until_it_is_set(directories, class_level):
    with pytest.raises(InputError, match=f"'cat', 'dog'.*data.class_level={class_level} for the"):
        annotate_directories(directories)
    assert annotate_directories(directories, class_level)["label"] == ["cat", "dog", "cat"]


@pytest.mark.parametrize(
    "directories",
    [["cat/images", "dog/images"], ["cat/tabby", "cat/manx", "dog/pug"], ["train", "bus"]],
)
def test_unambiguous_first_level_names_the_class(directories):
    labels = annotate_directories(directories)["label"]
    assert labels == [directory.split("/")[0] for directory in directories]


def test_unusable_class_level_is_refused(photos):
    with pytest.raises(InputError, match="class_level=2, but no image"):
        ImageFolder(root=photos, class_level=2).read()
    with pytest.raises(InputError, match="class_level does not apply"):
        ImageFolder(root=photos, table=photos / "red" / "0.png", class_level=1)


def test_predict_reads_every_pillow_format_and_lists_other_files(run_cli, photos, tmp_path):
    console = run_cli("w2s", *TRAIN_ARGUMENTS, f"data.root={photos}").out
    assert "'blue', 'red'" in console
    formats = {"a.avif": "AVIF", "b.jfif": "JPEG", "c.pcx": "PCX", "d.download": "PNG", "e": "JPEG"}
    (directory := tmp_path / "new").mkdir()
    for name, image_format in formats.items():
        Image.open(photos / "red" / "0.png").save(directory / name, image_format)
    (directory / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    (directory / "readme.txt").write_text("P1 is the first camera.")
    errors = run_cli("w2s-predict", "model=run", "input=new", "output=new.parquet").err
    predictions = pd.read_parquet("new.parquet")
    assert predictions["id"].tolist() == list(formats)
    assert set(predictions["student"]) == {"red"}
    assert "phone.heic" in errors and "readme.txt" in errors


def test_one_error_names_every_corrupt_image(photos):
    corrupt_paths = [photos / "red" / "0.png", photos / "red" / "58.png", photos / "blue" / "1.png"]
    for path, byte_count in zip(corrupt_paths, (0, 20, 200), strict=True):
        path.write_bytes(path.read_bytes()[:byte_count])
    images = ImageFolder(root=photos).read().inputs
    first_batch = images.select([images.items.index(corrupt_paths[0])])
    with pytest.raises(InputError, match="3 of 60 images") as raised:
        encode(first_batch, "pixels")
    assert all(str(path) in str(raised.value) for path in corrupt_paths)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 16])
@pytest.mark.parametrize("is_color", [False, True], ids=["gray", "rgb"])
def test_16_bit_png_keeps_its_contrast(bit_depth, is_color):
    expected = np.dstack([RAMP, RAMP.T, 255 - RAMP]) if is_color else RAMP
    pixels = np.rint(expected * (2**bit_depth - 1) / 255).astype(np.uint16)
    encoded = encode_16_bit_rgb_png(pixels) if is_color else encode_pixels(pixels)
    np.testing.assert_array_equal(decode_pixels(Images([encoded]))[0], expected)


@pytest.mark.parametrize(
    "pixels",
    [(RAMP + 29_000).astype("u2"), (RAMP * 8 - 1000).astype("i4"), (RAMP / 1e5).astype("f4")],
    ids=["offset", "signed", "small floats"],
)
def test_narrow_or_signed_values_are_stretched(pixels):
    np.testing.assert_array_equal(decode_pixels(Images([encode_pixels(pixels, "TIFF")]))[0], RAMP)


def test_float_images_share_one_scale_in_subsets_and_in_the_cache():
    items = [encode_pixels((RAMP / 255 * peak).astype("f4"), "TIFF") for peak in (1, 1.01, 0.5)]
    images = Images(items)
    expected = np.stack([RAMP * peak / 1.01 for peak in (1, 1.01, 0.5)])
    np.testing.assert_allclose(decode_pixels(images), expected, atol=0.51)
    np.testing.assert_allclose(decode_pixels(images.select([2])), expected[2:], atol=0.51)
    for value_range, brightest in (((0, 0.5), 1), ((0, 2), 0.25)):
        features = encode(Images(items[2:], value_range=value_range), "pixels", size=16)
        assert features.max() == pytest.approx(brightest, abs=0.003)


def test_description_restores_the_scale():
    training_images = Images([encode_pixels((RAMP * 16).astype("u2"))])
    description = json.loads(json.dumps(training_images.describe()))
    dark_image = encode_pixels(RAMP.astype("u2"))
    found = decode_pixels(Images.from_description([dark_image], description))[0]
    np.testing.assert_allclose(found, RAMP * 255 / 4095, atol=0.5)


def test_saved_student_applies_the_training_scale(run_cli, tmp_path):
    """The classes differ only in brightness, so a scale for each image or call fails."""
    generator = np.random.default_rng(0)
    for name, minimum in (("dark", 1000), ("light", 1300)):
        (tmp_path / "scans" / name).mkdir(parents=True)
        for index in range(24):
            pixels = generator.integers(minimum, minimum + 100, (8, 8), dtype="u2")
            Image.fromarray(pixels).save(f"scans/{name}/{index}.png")
    assert "1000 is black and 1399" in run_cli("w2s", *TRAIN_ARGUMENTS, "data.root=scans").out
    for name in ("dark", "light"):
        assert load_student("run").predict([f"scans/{name}/0.png"]).tolist() == [name]
        run_cli("w2s-predict", "model=run", f"input=scans/{name}", f"output={name}.parquet")
        assert set(pd.read_parquet(f"{name}.parquet")["student"]) == {name}


def test_class_level_is_a_config_key(run_cli, photos, tmp_path):
    for site in ("site_a", "site_b"):
        shutil.copytree(photos, tmp_path / "sites" / site)
    assert "class_level=2" in run_cli("w2s", *TRAIN_ARGUMENTS, "data.root=sites", check=False).err
    run_cli("w2s", *TRAIN_ARGUMENTS, "data.root=sites", "data.class_level=2")
    assert load_student("run").task.classes == ("blue", "red")


def test_description_without_value_range_scales_by_pixel_type():
    items = [encode_pixels((RAMP * 16).astype("u2")), encode_pixels(RAMP.astype("f4"), "TIFF")]
    found = decode_pixels(Images.from_description(items, {"shape": None, "white": 255}))
    np.testing.assert_array_equal(found, [RAMP // 16, RAMP])


@pytest.mark.parametrize("is_struct", [False, True], ids=["bytes", "struct"])
def test_image_column_is_read_in_training_and_prediction(run_cli, photos, is_struct):
    paths = sorted(photos.glob("*/*.png"))
    cells = [path.read_bytes() for path in paths]
    if is_struct:
        cells = [{"bytes": cell, "path": "image.png"} for cell in cells]
    table = pd.DataFrame({"image": cells, "label": [path.parent.name for path in paths]})
    table.to_parquet("images.parquet")
    run_cli("w2s", *TRAIN_ARGUMENTS, "data.table=images.parquet", "data.columns.file=image")
    Path("shards").mkdir()
    table[["image"]][::-1].to_parquet("shards/part-0.parquet", index=False)
    run_cli("w2s-predict", "model=run", "input=shards", "output=predicted.parquet")
    assert pd.read_parquet("predicted.parquet")["student"].tolist() == table["label"][::-1].tolist()
    np.testing.assert_array_equal(
        encode(Images(table["image"]), "pixels"), encode(Images(paths), "pixels")
    )


def test_fingerprint_covers_image_bytes_in_a_table(tmp_path):
    fingerprints = set()
    for value in (0, 1):
        cells = [encode_pixels(np.full((4, 4), value, "u1"))]
        pd.DataFrame({"file": cells}).to_parquet(tmp_path / "part-0.parquet")
        fingerprints.add(ImageFolder(table=tmp_path, strong="pixels").compute_fingerprint())
    assert len(fingerprints) == 2


@pytest.mark.parametrize("input_class", [Images, Texts])
@pytest.mark.parametrize(
    "items",
    [None, 3, "cat.png", Path("cat.png"), {"a": "b"}, pd.DataFrame({"a": ["b"]}), ["a", None]],
    ids=lambda items: type(items).__name__,
)
def test_wrong_input_type_is_an_input_error(input_class, items):
    with pytest.raises(InputError, match=r"takes a list of|Row 1 is None"):
        input_class(items)


def test_ragged_arrays_and_reversed_value_range_are_input_errors():
    with pytest.raises(InputError, match="do not form one array"):
        Images([np.zeros((2, 2)), np.zeros((3, 3))])
    with pytest.raises(InputError, match="value_range"):
        Images(["cat.png"], value_range=(1, 0))


def test_inference_input_keeps_an_empty_text(tmp_path):
    student = LinearProbe(Ridge()).fit([[0.0], [1.0]], [0, 1])
    student.view = {"kind": "text"}
    pd.DataFrame({"text": ["good", "", "bad"]}).to_csv(tmp_path / "new.csv", index=False)
    assert read_inference_rows(student, tmp_path / "new.csv", {})[0] == ["good", "", "bad"]


def test_inference_input_matches_feature_columns_by_name(tmp_path):
    student, path = LinearProbe(Ridge()).fit(np.eye(2), [0, 1]), tmp_path / "new.csv"
    student.view = {"kind": "embedding", "feature_names": ["age", "income"]}
    pd.DataFrame({"income": [10.0, 20.0], "zip": 7.0, "age": [1.0, 2.0]}).to_csv(path, index=False)
    for columns in ({}, {"strong": ["income", "age"]}):
        assert read_inference_rows(student, path, columns)[0][:].tolist() == [[1, 10], [2, 20]]
    pd.DataFrame({"height": [1.0], "weight": [2.0]}).to_parquet(tmp_path / "other.parquet")
    with pytest.raises(InputError, match=r"age.*income"):
        read_inference_rows(student, tmp_path / "other.parquet", {})
