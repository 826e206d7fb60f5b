"""Defaults standardize columns of mixed scales, and leave all other features unchanged."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from w2s_torch import FineTune, InputError, Learner, LinearProbe, NTKHead
from w2s_torch.learners import CNN, MLP
from w2s_torch.solvers import Averaging, FeatureDesign, GradientDescent, Logistic, MinNorm, Ridge
from w2s_torch.sources.gaussian import Gaussian
from w2s_torch.utils.serializable import InputRequirements

GENERATOR = np.random.default_rng(0)
LABELS = np.arange(1000) % 3
SIGNAL = 3 * np.eye(3, 8)[LABELS] + GENERATOR.normal(size=(1000, 8))
NOISE = GENERATOR.normal(size=(1000, 12))
TRAIN, TEST = slice(400), slice(400, None)
MIXED_SCALE_FEATURES = {
    "timestamp": np.c_[SIGNAL, 1.7e9 + 3e7 * NOISE[:, 0]],
    "large_majority": np.c_[SIGNAL, 2e4 * NOISE],
    "small_signal": np.c_[1e-5 * SIGNAL[:, :3], NOISE],
    "moderate": np.c_[SIGNAL[:, :3] / 10, SIGNAL[:, 3:], 10 * NOISE[:, 0]],
    "large_constant": np.c_[SIGNAL, np.full(1000, 1.7e9 + 128)],
}
DEFAULT_LEARNERS = {
    "ridge": LinearProbe(Ridge()),
    "logistic": LinearProbe(Logistic()),
    "sgd": LinearProbe(GradientDescent()),
    "adam": LinearProbe(GradientDescent(optimizer="adam")),
    "finetune": FineTune(MLP(width=64, depth=1), GradientDescent()),
    "ntk": NTKHead(MLP(width=64, depth=1), Ridge()),
}


def compute_accuracy(model, x):
    return np.mean(np.asarray(model.fit(x[TRAIN], LABELS[TRAIN]).predict(x[TEST])) == LABELS[TEST])


@pytest.mark.parametrize("case", MIXED_SCALE_FEATURES)
@pytest.mark.parametrize("name", DEFAULT_LEARNERS)
def test_defaults_match_scikit_learn_with_a_standard_scaler(name, case):
    x = MIXED_SCALE_FEATURES[case].astype("f4")
    expected = compute_accuracy(make_pipeline(StandardScaler(), LogisticRegression()), x)
    assert compute_accuracy(DEFAULT_LEARNERS[name].clone(), x) > expected - 0.03


@pytest.mark.parametrize("row_count", [400, 15], ids=["primal", "dual"])
def test_standardized_weights_equal_scikit_learn_for_the_original_columns(row_count):
    x, y = MIXED_SCALE_FEATURES["large_majority"][:row_count] + 5, LABELS[:row_count]
    for solver, reference in (
        (Ridge(2.0, standardize=True), RidgeClassifier(2.0)),
        (Logistic(0.5, standardize=True), LogisticRegression(alpha=2, tol=1e-10)),
    ):
        expected = make_pipeline(StandardScaler(), reference).fit(x, y).decision_function(x)
        layer = LinearProbe(solver).fit(x, y).to_linear()
        np.testing.assert_allclose(layer(torch.tensor(x)).detach(), expected, atol=1e-4)


@pytest.mark.parametrize("solver", [Ridge(), Logistic()], ids=["ridge", "logistic"])
def test_fix_choices_reproduces_the_fit(solver):
    x = MIXED_SCALE_FEATURES["timestamp"]
    probe = LinearProbe(solver).fit(x, LABELS)
    refit = LinearProbe(solver.fix_choices(probe.report)).fit(x, LABELS)
    assert probe.report["standardized"]
    torch.testing.assert_close(refit(x), probe(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "solver",
    [
        Ridge(1.0),
        Ridge([1.0, 10.0]),
        Ridge(standardize=False),
        Logistic(1.0),
        GradientDescent(lr=1e-3, epochs=1),
        MinNorm(),
        Averaging(),
    ],
)
def test_explicit_settings_stay_rotation_invariant(solver):
    x, rotation = MIXED_SCALE_FEATURES["moderate"], np.linalg.qr(NOISE[:9, :9])[0]
    expected = LinearProbe(solver).fit(x @ rotation, LABELS)(x @ rotation)
    torch.testing.assert_close(LinearProbe(solver).fit(x, LABELS)(x), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("row_count", [5, 30, 1000])
def test_only_mixed_scales_are_standardized(row_count):
    generator = np.random.default_rng(1)
    embeddings = generator.normal(size=(1000, 384)) * generator.uniform(0.5, 2, 384)
    dead_units = embeddings * np.r_[1e-32, 1e-32, 1e-8, np.ones(381)]
    word_counts = generator.poisson(1 / np.arange(1, 301), size=(1000, 300))
    for x in (load_digits().data, embeddings, embeddings.clip(min=0), dead_units, word_counts):
        assert FeatureDesign(x[:row_count]).standardize(center=True).scale is None
    table = load_breast_cancer().data[:row_count]
    np.testing.assert_allclose(FeatureDesign(table).standardize(center=True).scale, table.std(0))


@pytest.mark.parametrize("solver", [Ridge(), Logistic(), GradientDescent()])
def test_gaussian_model_is_never_standardized(solver):
    spectrum = {"p": 1.8, "q": 0.05, "r": 0.1}
    source = Gaussian(n=40, m=5, strong=spectrum, weak=spectrum)
    data = source.load(
        strong=InputRequirements(rotation_invariant=False)
    )  # all columns, not compressed
    rows, y = data.clean.strong, data.clean_labels
    assert FeatureDesign(rows[:]).standardize(center=True).scale is not None
    size = rows.shape[1]
    rotated = rows[:].numpy() @ np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0]
    expected = LinearProbe(replace(solver, standardize=False)).fit(rotated, y)(rotated)
    scores = LinearProbe(solver).fit(rows.select(slice(None)), y)(rows)
    np.testing.assert_allclose(scores, expected, atol=1e-2)
    with pytest.raises(InputError, match="standardize=True"):
        LinearProbe(replace(solver, standardize=True)).fit(rows, y)


def test_cnn_standardizes_channels_and_stores_their_scales(tmp_path):
    noise = np.random.default_rng(2).normal(size=(1000, 2, 4, 4))
    x = np.stack([noise[:, 0] + 2 * LABELS[:, None, None], 2e4 * noise[:, 1]], 1).astype("f4")
    learner = FineTune(CNN(channels=4, width=16), GradientDescent(optimizer="adam", lr=0.01))
    assert compute_accuracy(learner, x) > 0.95
    learner.save(tmp_path / "cnn.safetensors")
    assert torch.equal(Learner.load(tmp_path / "cnn.safetensors")(x), learner(x))


def test_outlier_scaling_preserves_relative_scales_of_embedding_columns():
    generator = np.random.default_rng(3)
    embedding = np.c_[SIGNAL, generator.normal(size=(1000, 120)) * generator.uniform(0.3, 1, 120)]
    x = np.c_[embedding, 3e7 * NOISE[:, 0]]
    probe = LinearProbe(Ridge()).fit(x, LABELS)
    assert probe.report["standardized"] == "outliers"
    rescaled = np.c_[embedding / embedding.var(0).mean() ** 0.5, x[:, -1] / x[:, -1].std()]
    expected = RidgeClassifier(probe.report["alpha"]).fit(rescaled, LABELS)
    refit = LinearProbe(Ridge().fix_choices(probe.report)).fit(x, LABELS)
    for learner in (probe, refit):
        np.testing.assert_allclose(learner(x), expected.decision_function(rescaled), atol=1e-6)
