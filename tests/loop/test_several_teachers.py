"""Several label sources: parsing, aggregation, use by `auto`, and their summary."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.neighbors import KNeighborsClassifier

from w2s_torch import Auto, InputError, LinearProbe, W2SData, loop, weak_to_strong
from w2s_torch.loop.methods.auto.cross_fit import CrossFit
from w2s_torch.solvers import GradientDescent, Logistic, Ridge
from w2s_torch.sources.file import EmbeddingsFile

ARMS = ["weak", "student"]
CLASSES = np.array(["cat", "dog", "eel"], dtype=object)
SIZES = {"n": 90, "n_test": 300}
RNG = np.random.default_rng(0)
Y = RNG.integers(3, size=900)
X = (2.5 * np.eye(3, 12)[Y] + RNG.normal(size=(900, 12))).astype(np.float32)


def simulate_votes(accuracy, coverage):
    votes = np.where(RNG.random(len(Y)) < accuracy, Y, (Y + RNG.integers(1, 3, len(Y))) % 3)
    return np.where(RNG.random(len(Y)) < coverage, votes, -1)


VOTES = np.stack([simulate_votes(*each) for each in [(0.95, 0.7), (0.4, 0.6), (0.4, 0.6)]], 1)
NAMED_VOTES = np.where(VOTES < 0, None, CLASSES[VOTES])
TABLE = pd.DataFrame(NAMED_VOTES, columns=["expert", "rule_1", "<b>rule</b>"])


def build_data(**arrays):
    arrays = arrays or {"weak_votes": TABLE}
    return W2SData.from_arrays(**{"strong": X, "label": CLASSES[Y]} | SIZES | arrays)


@pytest.fixture(scope="module")
def result():
    return weak_to_strong(build_data(), arms=ARMS)


@pytest.mark.parametrize(
    "arrays",
    [
        {"weak_votes": TABLE},
        {"weak_votes": TABLE.astype("category")},
        {"weak_votes": NAMED_VOTES.tolist()},
        {"weak_votes": list(NAMED_VOTES.T)},
        {"weak_votes": dict(TABLE.items())},
        {"weak_votes": np.where(VOTES < 0, np.nan, VOTES), "label": Y},
        {"weak_votes": torch.from_numpy(VOTES), "label": Y, "unlabeled": -1},
    ],
)
def test_every_form_of_votes_gives_the_same_vote_fractions(arrays):
    pool = build_data(**arrays).pool
    votes = VOTES[pool.index]
    counts = pd.DataFrame({index: (votes == index).sum(1) for index in range(3)})
    np.testing.assert_array_equal(pool.source_outputs, votes)
    np.testing.assert_allclose(pool.teacher_probabilities, counts.div(counts.sum(axis=1), axis=0))


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
@pytest.mark.parametrize("is_list", [False, True])
def test_votes_are_read_from_columns_or_from_lists(tmp_path, suffix, is_list):
    table = pd.DataFrame({"weak_votes": NAMED_VOTES.tolist()}) if is_list else TABLE
    table, path = table.assign(strong=X[:, 0], label=CLASSES[Y]), tmp_path / f"rows.{suffix}"
    if suffix == "jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, f"to_{suffix}")(path, index=False)
    columns = {} if is_list else {"weak_votes": list(TABLE)}
    data = EmbeddingsFile(path=path, columns=columns).load()
    np.testing.assert_array_equal(data.pool.source_outputs, VOTES[data.pool.index])
    assert data.source_names == (("source_0", "source_1", "source_2") if is_list else tuple(TABLE))


def test_several_probabilities_are_averaged_in_the_order_of_classes(tmp_path):
    first, second = RNG.dirichlet(np.ones(3), size=(2, len(Y)))
    second[::2] = np.nan
    expected = np.nanmean([first, second], axis=0)[:, ::-1]
    forms = {"a": first, "b": second}, [first, second], np.stack([first, second], 1)
    for weak_probs in forms:
        pool = build_data(weak_probs=weak_probs, classes=CLASSES[::-1]).pool
        np.testing.assert_allclose(pool.teacher_probabilities, expected[pool.index], atol=1e-6)
    table = pd.DataFrame({"a": list(first), "b": list(second), "strong": X[:, 0], "label": Y})
    table.to_parquet(tmp_path / "rows.parquet")
    data = EmbeddingsFile(path=tmp_path / "rows.parquet", columns={"weak_probs": ["a", "b"]}).load()
    expected = expected[data.pool.index, ::-1]
    np.testing.assert_allclose(data.pool.teacher_probabilities, expected, atol=1e-6)
    assert data.source_names == ("a", "b")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"weak_votes": VOTES, "label": Y}, "row 0 .*Set unlabeled=-1"),
        ({"weak_votes": np.where(VOTES < 0, np.nan, VOTES)}, "Use strings for all labels"),
        ({"weak_votes": np.full((900, 2), 0.5)}, "probabilities go in weak_probs"),
        ({"weak_votes": np.zeros((900, 2, 2))}, r"Give \[rows, sources\]"),
        ({"weak_votes": {"a": Y, "b": Y[1:]}}, "must have one shape"),
        ({"weak_votes": np.full((900, 2), np.nan)}, "'weak_votes'.*abstains on every pool row"),
        ({"weak_votes": TABLE, "weak_label": CLASSES[Y]}, "weak_label would be ignored"),
        ({"weak_votes": TABLE, "weak": X}, "but not both"),
        ({"weak_votes": VOTES, "label": X[:, :2] > 0}, "label is multilabel"),
    ],
)
def test_invalid_votes_are_refused(arrays, message):
    with pytest.raises(InputError, match=message):
        build_data(**arrays)


def test_label_model_matches_a_dense_maximum_a_posteriori_fit():
    votes, labels = VOTES[:60], Y[:60]
    one_hot = (votes[..., None] == np.arange(3)).astype(float)

    def compute_logits(z):
        weights, bias, confusion = 1.5 + z[0] + z[1:4], z[4:7] / 2, z[7:].reshape(3, 3, 3) / 2
        matrices = confusion + weights[:, None, None] * np.eye(3)
        return np.einsum("nsv,svc->nc", one_hot, matrices) + bias

    def compute_loss(z):
        return z @ z / 2 - log_softmax(compute_logits(z), axis=1)[np.arange(60), labels].sum()

    expected = compute_logits(minimize(compute_loss, np.zeros(34)).x)
    probabilities = np.where(votes[..., None] < 0, np.nan, one_hot)
    for outputs in map(torch.from_numpy, (votes, probabilities)):
        model = loop.LabelModel.fit(outputs, torch.from_numpy(labels), 3)
        np.testing.assert_allclose(model.compute_logits(outputs), expected, atol=5e-3)


def test_clean_rows_give_the_accurate_source_the_largest_weight(result):
    summary = result.summary.label_sources
    expert, *rules = summary.sources.values()
    assert summary.aggregation == "label_model"
    assert expert.weight > 1 + max(rule.weight for rule in rules)
    assert result.accuracy["weak"] > summary.majority_vote_accuracy + 0.1


def test_source_statistics_match_a_loop_over_rows(result, tmp_path):
    result.save(tmp_path)
    summary = json.loads((tmp_path / "result.json").read_text())["label_sources"]
    pool_votes = VOTES[result.data.pool.index]
    assert summary["coverage"] == pytest.approx((pool_votes >= 0).any(1).mean())
    for index, name in enumerate(TABLE):
        agreements = []
        for row in pool_votes[pool_votes[:, index] >= 0]:
            if len(modes := pd.Series(np.delete(row, index)).loc[lambda v: v >= 0].mode()):
                agreements.append((modes == row[index]).mean())
        has_vote, source = VOTES[:, index] >= 0, summary["sources"][name]
        assert source["coverage"] == pytest.approx((pool_votes[:, index] >= 0).mean())
        assert source["agreement"] == pytest.approx(np.mean(agreements))
        assert source["accuracy"] == pytest.approx((VOTES[:, index] == Y)[has_vote].mean())
        assert source["labeled_rows"] == has_vote.sum()
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;rule" in page and "<b>rule" not in page


def test_students_without_true_labels_do_not_depend_on_the_clean_rows(result):
    data, no_rows = result.data, torch.arange(0)
    unlabeled = replace(data, clean=data.clean.select(no_rows), clean_labels=no_rows)
    expected = weak_to_strong(unlabeled, arms=ARMS)
    requested = weak_to_strong(data, strong=Auto(use_clean="none"), arms=ARMS)
    for student in (requested.student, result.arms["student_none"]):
        torch.testing.assert_close(student(X), expected.student(X), rtol=0, atol=0)
    for run in (expected, requested):
        assert run.summary.label_sources.aggregation == "majority_vote"
        assert run.accuracy["weak"] == result.summary.label_sources.majority_vote_accuracy


def test_validation_logits_come_from_label_models_without_those_rows(result):
    inputs = loop.generate_pseudolabels(result.data, None)

    def predict_uniform(rows):
        return torch.full((len(rows or inputs.pool), 3), 1 / 3, device=inputs.runner.data_device)

    cross_fit = CrossFit(inputs, torch.arange(len(inputs.pool)), predict_uniform, False)
    votes, labels = inputs.clean.source_outputs, inputs.clean_labels.cpu()
    actual = cross_fit.validation_logits[cross_fit.validation_indices.argsort()].softmax(1).cpu()
    assert len(cross_fit.folds) == 5
    for mask in cross_fit.folds:
        rows = mask & (votes >= 0).any(1)
        expected = loop.LabelModel.fit(votes[~mask], labels[~mask], 3).compute_logits(votes[rows])
        torch.testing.assert_close(actual[rows], expected.softmax(1))


def test_rows_without_a_vote_improve_the_student():
    """The rules never vote for class 0, so only the rows without a vote represent it."""
    votes = np.where(np.stack([Y == 1, Y == 2], 1), [1, 2], np.nan)
    data = W2SData.from_arrays(strong=X, weak_votes=votes, label=Y, **SIZES)
    inputs, test = loop.generate_pseudolabels(data, None), data.test.index
    with_rows, without_rows = (
        (loop.fit_student(each).learner.predict(X[test]).numpy() == Y[test]).mean()
        for each in (inputs, replace(inputs, full_pool=None))
    )
    assert with_rows > 0.85 and with_rows > without_rows + 0.05


def test_a_teacher_that_memorizes_the_clean_rows_gets_no_weight_for_it():
    views = {"signal": X[:, :3], "noise": X[:, 3:]}
    weak = {"signal": LinearProbe(Logistic(C=1.0)), "noise": KNeighborsClassifier(1)}
    result = weak_to_strong(build_data(weak=views), weak, LinearProbe(Ridge()), arms=ARMS)
    sources, pool = result.summary.label_sources.sources, result.data.pool
    assert sources["signal"].weight > 1 + sources["noise"].weight
    expected = result.arms["signal"].probabilities(X[pool.index, :3])
    np.testing.assert_allclose(pool.source_outputs[:, 0], expected, atol=1e-6)
    assert result.accuracy["weak"] > 0.85 and {"signal", "noise"} < result.summary.arms.keys()


def test_auto_refits_a_probe_teacher_that_takes_gradient_steps():
    weak = LinearProbe(GradientDescent(lr=0.1, epochs=3))
    result = weak_to_strong(build_data(weak=X[:, :3]), weak, arms=ARMS)
    assert result.summary.method["used"] == "select" and result.accuracy["student"] > 0.85


@pytest.mark.parametrize(
    ("weak", "message"),
    [
        ([], "has no learner"),
        ([None], "must be a Learner"),
        ({"student": LinearProbe(Ridge())}, "differ from the names of the arms"),
    ],
)
def test_invalid_teacher_collections_are_refused(weak, message):
    with pytest.raises(InputError, match=message):
        weak_to_strong(build_data(weak=X), weak)


def test_command_line_runs_on_vote_columns_without_true_labels(tmp_path, run_cli):
    texts = [f"a {name} number {index}" for index, name in enumerate(CLASSES[Y])]
    table = TABLE.set_axis(["a", "b", "c"], axis=1).assign(text=texts)
    table.to_csv(tmp_path / "rows.csv", index=False)
    source = ("data=text", "data.path=rows.csv", "data.strong.name=tfidf")
    run_cli("w2s-embed", *source, "data.columns.weak_votes=[a,b,c]", "output=e.parquet")
    exported = EmbeddingsFile(path="e.parquet").load().pool
    np.testing.assert_array_equal(exported.source_outputs, VOTES[exported.index])
    directory = run_cli("w2s", *source, "data.columns.weak_votes=[a,b,c]").output_directory
    sources = json.loads((directory / "result.json").read_text())["label_sources"]["sources"]
    assert list(sources) == ["a", "b", "c"] and sources["a"]["accuracy"] is None
    assert pd.read_parquet(directory / "predictions.parquet")["student"].tolist() == [*CLASSES[Y]]
