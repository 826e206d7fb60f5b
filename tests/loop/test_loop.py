import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, RidgeClassifier

from w2s_torch import LinearProbe, W2SData, load_student, weak_to_strong
from w2s_torch.data.module import GroundTruthLabels
from w2s_torch.solvers import GradientDescent, Logistic, MinNorm, Ridge


def make_arrays(k=2, row_count=900, d=12):
    rng = np.random.default_rng(0)
    strong = rng.normal(size=(row_count, d))
    label = np.array(["ant", "bee", "cow"])[(strong[:, :k] + 0.3 * np.arange(k)).argmax(1)]
    return {
        "weak": strong[:, :4] + rng.normal(size=(row_count, 4)),
        "strong": strong,
        "label": label,
    }


def run_loop(data, strong=None, **options):
    weak = None if data.pool.weak is None else LinearProbe(Logistic(1.0))
    return weak_to_strong(data, weak, strong or LinearProbe(Ridge(1.0)), **options)


@pytest.mark.parametrize("k", [2, 3])
def test_metrics_match_the_same_procedure_in_scikit_learn(k):
    arrays = make_arrays(k)
    data = W2SData.from_arrays(**arrays, n=60, n_test=300)
    summary = run_loop(data, pseudolabels="hard").summary
    clean, pool, test = data.clean.index, data.pool.index, data.test.index
    weak, strong, y = arrays.values()
    teacher = LogisticRegression(tol=1e-10).fit(weak[clean], y[clean])
    arms = {
        "weak": (teacher, weak),
        "student": (RidgeClassifier().fit(strong[pool], teacher.predict(weak[pool])), strong),
        "ceiling": (RidgeClassifier().fit(strong[pool], y[pool]), strong),
        "strong_clean": (RidgeClassifier().fit(strong[clean], y[clean]), strong),
    }
    predicted = {arm: model.predict(x[test]) for arm, (model, x) in arms.items()}
    for arm, (model, x) in arms.items():
        assert summary["accuracy"][arm] == pytest.approx(
            metrics.accuracy_score(y[test], predicted[arm])
        )
        assert summary["balanced_accuracy"][arm] == pytest.approx(
            metrics.balanced_accuracy_score(y[test], predicted[arm])
        )
        if k == 2:
            assert summary["auc"][arm] == pytest.approx(
                metrics.roc_auc_score(y[test], model.decision_function(x[test]))
            )
    w, s, c = (predicted[arm] == y[test] for arm in ("weak", "student", "ceiling"))
    assert summary["pgr"] == pytest.approx((s.mean() - w.mean()) / (c.mean() - w.mean()))
    assert summary["agreement"] == pytest.approx((predicted["weak"] == predicted["student"]).mean())
    error_counts = [summary["errors"][key] for key in ("copied", "fixed", "added")]
    assert error_counts == [(~w & ~s).sum(), (~w & s).sum(), (w & ~s).sum()]


@pytest.mark.parametrize(
    "strong",
    [
        None,
        LinearProbe(Ridge()),
        LinearProbe(Logistic()),
        LinearProbe(GradientDescent(holdout=0.2)),
    ],
)
def test_shuffling_the_true_pool_and_test_labels_leaves_the_student_unchanged(strong):
    data = W2SData.from_arrays(**make_arrays(3), n=60, n_test=300)
    shuffled = replace(
        data,
        ground_truth=GroundTruthLabels(
            data.ground_truth.pool.roll(1), data.ground_truth.test.roll(1)
        ),
    )
    original, permuted = (weak_to_strong(inputs, strong=strong) for inputs in (data, shuffled))
    assert torch.equal(original.student.weight, permuted.student.weight)
    assert permuted.accuracy["ceiling"] < 0.5 < original.accuracy["ceiling"]
    assert strong is None or not strong.fitted


def test_multilabel_reports_per_label_and_exact_match():
    arrays = make_arrays()
    arrays["label"] = (arrays["strong"][:, :3] > 0).astype(int)
    data = W2SData.from_arrays(**arrays, n=60, n_test=300)
    result = run_loop(data)
    is_correct = (
        result.student.predict(data.test.strong).numpy() == arrays["label"][data.test.index]
    )
    assert result.accuracy["student"] == pytest.approx(is_correct.mean())
    assert result.summary["exact_match"]["student"] == pytest.approx(is_correct.all(1).mean())
    assert result.predictions().to_pylist()[0]["label"] == arrays["label"][0].tolist()


def test_logit_pseudolabels_are_the_regression_targets():
    arrays = make_arrays()
    data = W2SData.from_arrays(**arrays, n=60, n_test=300)
    result = run_loop(data, LinearProbe(MinNorm(), bias=False), pseudolabels="logits")
    scores = result.teacher(arrays["weak"][data.pool.index]).numpy()
    expected = np.linalg.lstsq(arrays["strong"][data.pool.index], scores, rcond=None)[0]
    np.testing.assert_allclose(result.student.weight[0], expected, atol=1e-6)


def test_pgr_is_null_if_the_ceiling_is_below_the_teacher():
    arrays = make_arrays(d=300)
    result = run_loop(
        W2SData.from_arrays(**arrays, n=100, m=301, n_test=400), LinearProbe(MinNorm())
    )
    assert result.accuracy["ceiling"] < result.accuracy["weak"]
    assert result.pgr is None and "not above the teacher" in str(result)


def test_saved_run_has_the_original_labels_and_ids(tmp_path):
    arrays = make_arrays(3)
    result = run_loop(W2SData.from_arrays(**arrays, id=np.arange(900) + 7000, n=60, n_test=300))
    result.save(tmp_path, save_probs=True)
    summary = json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)
    assert summary["format"] == 1 and summary["accuracy"] == result.accuracy
    table = pd.read_parquet(tmp_path / "predictions.parquet")
    assert (table["label"] == arrays["label"]).all() and (table["id"] == table["row"] + 7000).all()
    assert (table["student"] == load_student(tmp_path).predict(arrays["strong"])).all()
    np.testing.assert_allclose(
        np.stack(table["weak_probs"]), result.teacher.probabilities(arrays["weak"]), atol=1e-6
    )
    test = table[table["split"] == "test"]
    assert (test["student"] == test["label"]).mean() == pytest.approx(result.accuracy["student"])


def test_abstentions_are_not_trained_on_and_every_null_has_a_reason(tmp_path):
    arrays = make_arrays()
    weak_label = arrays["label"].astype(object)
    weak_label[::3] = None
    result = run_loop(
        W2SData.from_arrays(strong=arrays["strong"], weak_label=weak_label), pseudolabels="hard"
    )
    is_labeled = pd.notna(weak_label)
    expected = RidgeClassifier().fit(arrays["strong"][is_labeled], arrays["label"][is_labeled])
    np.testing.assert_allclose(result.student.weight.ravel(), expected.coef_.ravel(), atol=1e-9)
    nulls = [key for key, value in result.summary.items() if value is None]
    assert "pgr" in nulls and set(nulls) <= set(result.summary["reasons"])
    assert {f"accuracy.{arm}" for arm in result.accuracy} <= set(result.summary["reasons"])
    table = pd.read_parquet(result.save(tmp_path, save_probs=True) / "predictions.parquet")
    assert (table["weak"].notna() == is_labeled).all() and table["student"].notna().all()


def test_lightning_logger_receives_the_full_curve_of_each_arm(tmp_path):
    logger = CSVLogger(tmp_path)
    data = W2SData.from_arrays(**make_arrays(), n=60, n_test=300)
    curves = run_loop(data, LinearProbe(GradientDescent(epochs=3)), logger=logger).summary["curves"]
    logged = pd.read_csv(f"{logger.log_dir}/metrics.csv")
    for arm in ("student", "ceiling"):
        np.testing.assert_allclose(
            logged[f"{arm}/loss"].dropna(), [step["loss"] for step in curves[arm]]
        )
