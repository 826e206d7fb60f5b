"""Stored encoder settings, and the features that a saved student computes from them."""

import hashlib
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer

from w2s_torch import InputError, load_student
from w2s_torch.encoders import EncoderConfig, Texts, encode, make_encoder
from w2s_torch.encoders.cache import FeatureCache
from w2s_torch.encoders.preprocessing import describe_preprocessing
from w2s_torch.encoders.weights import digest_model, locate_model
from w2s_torch.inference.student import Preprocessor
from w2s_torch.learners import LastBlocks
from w2s_torch.sources.builtin import Digits, Mnist
from w2s_torch.sources.text import TextFile
from w2s_torch.utils.serializable import InputRequirements

TEXTS = ["red green blue", "no yes"]


def build_preprocessing(view):
    encoder = make_encoder(view, "text")
    return describe_preprocessing(encoder, Texts(TEXTS), encoder(Texts(TEXTS)))


def build_legacy_preprocessing(directory, **overrides):
    """Return a preprocessing as the first release stored it."""
    patterns = ["*.json", "model.safetensors", "1_Pooling/config.json"]
    paths = sorted(path for pattern in patterns for path in directory.glob(pattern))
    digest = hashlib.sha256(b"".join(hashlib.sha256(p.read_bytes()).digest() for p in paths))
    view = {"name": str(directory), "precision": "float32"}
    stored = {"kind": "text", "features": [16], "view": view, "state": {}}
    return stored | {"weights": digest.hexdigest()} | overrides


def compute_mean_states(model, tokenizer, texts):
    batches = (
        tokenizer(text, truncation=True, max_length=512, return_tensors="pt") for text in texts
    )
    return torch.cat([model(**batch).last_hidden_state.mean(1) for batch in batches])


@pytest.fixture
def table_path(tmp_path):
    generator, labels = np.random.default_rng(0), np.arange(60) % 2
    rows = [[*generator.choice(["red", "green", "blue"], 4), ("no", "yes")[y]] for y in labels]
    table = pd.DataFrame({"text": map(" ".join, rows), "label": labels})
    table.to_csv(tmp_path / "texts.csv", index=False)
    return tmp_path / "texts.csv"


def test_legacy_preprocessing_keeps_mean_pooling(save_text_model, tokenizer, model_directory):
    expected = compute_mean_states(save_text_model("BloomModel"), tokenizer, TEXTS)
    encode(Texts(TEXTS), model_directory, precision="float32")  # caches the last token
    actual = Preprocessor(build_legacy_preprocessing(model_directory))(TEXTS, cache=True)[:]
    torch.testing.assert_close(actual, expected)


def test_legacy_preprocessing_ignores_sentence_settings(
    save_sentence_model, tokenizer, model_directory
):
    pooling, prompts = {"pooling_mode": "weightedmean"}, {"query": "query: "}
    model = save_sentence_model(pooling, prompts=prompts, default_prompt_name="query")
    texts = [*TEXTS, "red " * 512 + "blue " * 100]
    with torch.no_grad():
        expected = compute_mean_states(model[0].model.eval(), tokenizer, texts)
    actual = Preprocessor(build_legacy_preprocessing(model_directory))(texts)[:]
    torch.testing.assert_close(actual, expected)


def test_legacy_preprocessing_of_masked_autoencoder_is_refused(
    save_model, transformers, model_directory
):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 32, "patch_size": 4}
    save_model("ViTMAEModel", num_hidden_layers=1, num_attention_heads=2, **sizes)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    processor.save_pretrained(model_directory)
    stored = build_legacy_preprocessing(model_directory, kind="image", shape=[32, 32], white=255)
    with pytest.raises(InputError, match=r"not deterministic.*train it again"):
        Preprocessor(stored)(np.random.default_rng(0).random((2, 32, 32)))


def test_legacy_tfidf_preprocessing_keeps_its_tokenization():
    texts = ["我们喜欢 电影", "नमक कमला", "电影 नमक"]
    reference = TfidfVectorizer(sublinear_tf=True).fit(texts)
    state = {"words": list(reference.get_feature_names_out()), "idf": list(reference.idf_)}
    stored = {"kind": "text", "features": [4], "view": {"name": "tfidf"}, "weights": ""}
    actual = Preprocessor(stored | {"state": state})(texts)[:]
    np.testing.assert_allclose(actual, reference.transform(texts).toarray(), rtol=1e-6)


def test_legacy_cache_entries_are_not_served(save_text_model, model_directory):
    save_text_model("BloomModel")
    identity = [{"name": "", "precision": "float32"}, {}, digest_model(model_directory)]
    FeatureCache(["text", identity]).add_rows(Texts(TEXTS).digests, np.zeros((2, 16)))
    assert encode(Texts(TEXTS), model_directory, precision="float32").all()


def test_precision_and_prompt_are_saved(save_text_model, model_directory, table_path):
    save_text_model()
    strong = {"name": str(model_directory), "prompt": "query: ", "precision": "bfloat16"}
    data = TextFile(path=table_path, n=10, strong=strong).load()
    assert data.metadata["views"]["strong"]["precision"] == "bfloat16"
    actual = Preprocessor(data.view)(TEXTS, cache=True)[:]
    torch.testing.assert_close(actual, encode(Texts(TEXTS), **strong))
    assert not torch.allclose(actual, encode(Texts(TEXTS), **strong | {"precision": None}))


def test_only_legacy_preprocessing_defaults_to_bfloat16(
    save_text_model, model_directory, monkeypatch
):
    save_text_model()
    monkeypatch.setattr("w2s_torch.encoders.pretrained.has_bfloat16", lambda device: True)
    assert build_preprocessing(str(model_directory))["view"]["precision"] == "float32"
    stored = build_legacy_preprocessing(model_directory, view={"name": str(model_directory)})
    assert Preprocessor(stored).encoder.precision == "bfloat16"


def test_hub_commit_is_saved(save_text_model, model_directory, tmp_path, monkeypatch):
    save_text_model()
    commits = {None: "a" * 40, "stable": "b" * 40}
    requested = []

    def download_snapshot(repository, revision, **options):
        requested.append(revision)
        snapshot = tmp_path / "hub" / "snapshots" / commits[revision]
        return shutil.copytree(model_directory, snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    for revision, commit in commits.items():
        stored = build_preprocessing({"name": "owner/model", "revision": revision})
        assert stored["view"]["revision"] == Preprocessor(stored).encoder.model_path.name == commit
    assert requested == [None, "stable"]
    assert Preprocessor(stored, model_directory)(TEXTS).shape == (2, 16)
    with pytest.raises(InputError, match=r"revision=stable .* local directory"):
        locate_model(EncoderConfig(str(model_directory), revision="stable"))


@pytest.mark.parametrize("learner", ["finetune", "ntk"])
def test_last_blocks_student_is_relocated_and_reads_long_texts(
    learner, run_cli, save_text_model, model_directory, table_path, tmp_path
):
    save_text_model(num_hidden_layers=1)
    source = "data=text", f"data.path={table_path}", "data.n=10", "data.strong.precision=float32"
    network = f"strong={learner}", "network@strong.module=minilm", "strong.module.name=./model"
    epochs = ["strong.solver.epochs=1"] if learner == "finetune" else []
    run_cli("w2s", *source, *network, *epochs, "save_probs=true", "hydra.run.dir=run")
    student = load_student(tmp_path / "run", encoder=model_directory.rename(tmp_path / "moved"))
    stored = pd.read_parquet(tmp_path / "run" / "predictions.parquet")
    texts = pd.read_csv(table_path)["text"][stored["row"]].tolist()
    probabilities = student.probabilities([*texts, "red " * 9 + "no " * 9, "red " * 9 + "yes " * 9])
    np.testing.assert_allclose(probabilities[:-2], np.stack(stored["student_probs"]), atol=1e-3)
    assert not np.allclose(probabilities[-1], probabilities[-2], atol=1e-5)


def test_source_settings_apply_to_network_encoder():
    needs = InputRequirements(view=LastBlocks("owner/model").encoder_overrides)
    view = Digits(strong={"size": 64, "precision": "float32"}, device="cpu").resolve_view(
        "strong", needs
    )
    assert (view.name, view.size, view.precision) == ("owner/model", 64, "float32")
    assert view.device == "cpu"
    assert Mnist().resolve_view("strong", needs).size is None  # 96 is the default of another model
    assert Mnist(strong={"device": "meta"}, device="cpu").resolve_view("strong").device == "meta"
    assert Mnist(device="cpu").resolve_view("weak").device is None


@pytest.mark.parametrize(
    "settings",
    [{"name": "timm/resnet18.a1_in1k"}, {"pooling": "max"}, {"revision": "x"}, {"features": 9}],
)
def test_settings_that_conflict_with_a_network_are_refused(settings):
    with pytest.raises(InputError, match=rf"data\.strong\.{next(iter(settings))}"):
        Mnist(strong=settings).resolve_view(
            "strong", InputRequirements(view=LastBlocks("owner/model").encoder_overrides)
        )


def test_setting_of_another_encoder_is_refused_at_load():
    with pytest.raises(InputError, match=r"data\.strong\.layer does not apply to random"):
        Digits(strong={"layer": 1}).load()


def test_weak_view_is_refused_with_a_given_teacher(table_path):
    table = pd.read_csv(table_path)
    table.assign(weak_label=table["label"]).to_csv(table_path, index=False)
    with pytest.raises(InputError, match=r"data\.weak\.features=5 has no effect"):
        TextFile(path=table_path, weak={"features": 5}, strong="tfidf").load()
