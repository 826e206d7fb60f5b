"""`w2s-predict` and `w2s-embed`, on the outputs and inputs of `w2s`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits

from w2s_torch import InputError, LinearProbe, W2SData, load_student, weak_to_strong
from w2s_torch.solvers import Ridge


@pytest.fixture
def train(run_cli):
    """Run `w2s` into the directory `run`, and return its summary and its predictions."""

    def run_w2s(*arguments):
        run_cli("w2s", *arguments, "strong=ridge", "save_probs=true", "hydra.run.dir=run")
        result = json.loads(Path("run/result.json").read_text())
        return result, pd.read_parquet("run/predictions.parquet")

    return run_w2s


@pytest.fixture
def predict(run_cli):
    def run_predict(path, *arguments):
        run_cli("w2s-predict", "model=run", f"input={path}", "save_probs=true", *arguments)
        return pd.read_parquet("labelled.parquet")

    return run_predict


def assert_same_student(labeled, predictions):
    assert labeled["student"].tolist() == predictions["student"].tolist()
    actual, expected = (np.stack(table["student_probs"]) for table in (labeled, predictions))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_predict_on_embeddings_matches_the_run(arrays, train, predict):
    names = [f"r{row}" for row in range(120)]
    np.savez(
        "josé (1).npz", emb=arrays["strong"], weak=arrays["weak"], label=arrays["label"], id=names
    )
    _, predictions = train("data=file", "data.path=josé (1).npz", "data.columns.strong=emb")
    labeled = predict("josé (1).npz")
    assert_same_student(labeled, predictions)
    assert labeled["id"].tolist() == names
    np.save("bare.npy", arrays["strong"])
    assert_same_student(predict("bare.npy"), predictions)
    student = load_student("run")
    assert student.predict(arrays["strong"]).tolist() == predictions["student"].tolist()
    x = torch.from_numpy(arrays["strong"])
    torch.testing.assert_close(student.to_linear()(x), student(x))


def test_teacher_outputs_without_labels_fit_a_student(arrays, train):
    outputs = np.where(np.arange(120) % 4, arrays["label"], "")
    np.savez("e.npz", strong=arrays["strong"], weak_label=outputs)
    result, predictions = train("data=file", "data.path=e.npz")
    assert result["accuracy"]["student"] is None and result["pgr"] is None
    assert predictions["weak"].isna().sum() == 30
    assert (predictions["student"] == arrays["label"]).mean() > 0.9


def test_unlabeled_pool_has_no_ceiling(arrays, train):
    arrays["label"][60:] = ""
    np.savez("e.npz", **arrays)
    result, _ = train("data=file", "data.path=e.npz", "data.n=30")
    assert result["accuracy"]["ceiling"] is None and result["pgr"] is None
    assert result["accuracy"]["student"] > 0.5 and result["sizes"]["m"] == 60


@pytest.mark.parametrize("view", ["tfidf", "bert"])
def test_predict_on_texts_matches_the_run(reviews, models, train, predict, view):
    texts, labels = reviews
    pd.DataFrame({"review": texts, "label": labels}).to_csv("t.csv")
    name = view if view == "tfidf" else shutil.copytree(models / view, "model")
    _, predictions = train(
        "data=text",
        "data.path=t.csv",
        "data.columns.text=review",
        f"data.strong.name={name}",
        "data.n=20",
    )
    assert_same_student(predict("t.csv"), predictions)
    Path("lines.txt").write_text("\n".join(texts))
    assert_same_student(predict("lines.txt", "header=[text]"), predictions)
    student = load_student("run")
    assert student.predict(texts).tolist() == predictions["student"].tolist()
    assert student.predict(texts[3]).tolist() == [predictions["student"][3]]
    assert len(student.predict([])) == 0
    if view == "bert":
        Path("model").rename("moved")
        with pytest.raises(InputError, match="does not exist"):
            load_student("run").predict(texts)
        assert_same_student(predict("t.csv", "encoder=moved"), predictions)
        with pytest.raises(InputError, match="not those that this student was trained on"):
            load_student("run", encoder=models / "gpt2").predict(texts)


def test_predict_on_images_matches_the_run(photos, models, train, predict):
    view = f"data.strong.name={models / 'test_resnet'}", "data.strong.size=32"
    _, predictions = train("data=image_folder", f"data.root={photos}", *view, "data.n=15")
    labeled = predict(photos)
    assert_same_student(labeled, predictions)
    assert labeled["id"].tolist() == predictions["id"].tolist()
    assert_same_student(predict(photos / labeled["id"][7]), predictions[7:8])
    images = [Image.open(photos / name).copy() for name in labeled["id"]]
    assert load_student("run").predict(images).tolist() == predictions["student"].tolist()


@pytest.mark.parametrize("output", ["e.npz", "e.parquet"])
def test_exported_embeddings_give_the_same_run_and_a_student_of_images(run_cli, train, output):
    direct, _ = train("data=digits", "data.m=200", "data.strong.features=90", "seed=3")
    run_cli("w2s-embed", "data.m=200", "data.strong.features=90", "seed=3", f"output={output}")
    result, predictions = train("data=file", f"data.path={output}", "seed=3")
    assert result["accuracy"] == direct["accuracy"]
    images, student = load_digits().images[predictions["id"]], load_student("run")
    assert student.predict(images).tolist() == predictions["student"].tolist()
    large = Image.fromarray(np.uint8(images[0] * 255 / 16)).resize((32, 32), 0).convert("RGB")
    assert student.predict(large).tolist() == [predictions["student"][0]]


def test_embed_exports_all_unlabeled_texts(reviews, run_cli):
    pd.DataFrame({"text": reviews[0]}).to_json("t.jsonl", orient="records", lines=True)
    run_cli("w2s-embed", "data=text", "data.path=t.jsonl", "data.strong.name=tfidf", "output=e")
    assert np.load("e/strong.npy").shape == (80, 11)
    assert sorted(path.name for path in Path().iterdir()) == ["e", "t.jsonl"]


def test_student_saved_from_python_loads(arrays, tmp_path):
    arrays["label"] = (arrays["strong"][:, :3] > 1).astype(int)
    data = W2SData.from_arrays(**arrays, n=30)
    result = weak_to_strong(data, LinearProbe(Ridge()), LinearProbe(Ridge()))
    result.save(tmp_path)
    assert (
        load_student(tmp_path)
        .predict(arrays["strong"])
        .equal(result.student.predict(arrays["strong"]))
    )


def test_invalid_input_prints_a_message_without_a_traceback(run_cli, train):
    train("data=digits", "data.m=100", "data.strong.name=pixels")
    run_cli("w2s-embed", "data.m=100", "data.strong.features=64", "output=other.npz")
    np.save("narrow.npy", np.zeros((3, 5)))
    np.save("unscaled.npy", load_digits().data)
    np.savez("nan.npz", strong=np.full((3, 64), np.nan))
    for command, message in [
        ("w2s-predict input=nan.npz", "model is not set"),
        ("w2s-predict model=. input=nan.npz", "student.safetensors does not exist"),
        ("w2s-predict model=run input=absent.npz", "input=absent.npz does not exist"),
        (
            "w2s-predict model=run input=nan.npz output=o.txt",
            "must end in .parquet, .csv or .jsonl",
        ),
        ("w2s-predict model=run input=nan.npz", "nan.npz, 'strong', row 0"),
        ("w2s-predict model=run input=narrow.npy", "shape [5]"),
        ("w2s-predict model=run input=unscaled.npy", "takes images"),
        ("w2s-predict model=run input=other.npz", "was made by the view"),
        ("w2s-embed data=file data.path=nan.npz", "no images or texts"),
        ("w2s-embed data=gaussian", "no images or texts"),
        ("w2s-embed output=run", "exists already"),
        ("w2s-embed data.strong.name=pixels data.strong.layer=2", "data.strong.layer"),
    ]:
        outcome = run_cli(*command.split(), check=False)
        assert outcome.code and message in outcome.err and "Traceback" not in outcome.err
    assert not Path("labelled.parquet").exists()
