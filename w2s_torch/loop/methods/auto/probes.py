"""Cross-validated linear probes on true labels, which are the reference arms of `Auto`."""

import torch
from torch import Tensor

from w2s_torch.data.rows import Rows
from w2s_torch.learners import Learner, LinearProbe
from w2s_torch.loop.methods.auto.refits import clone_with_chosen_penalty, predict_with_refits
from w2s_torch.loop.methods.sampling import sample_indices
from w2s_torch.loop.runner import FitRunner
from w2s_torch.solvers import FeatureDesign, Logistic, Ridge, Squared
from w2s_torch.solvers.cross_validation import cross_validate, select_scored_folds
from w2s_torch.utils import devices

_TUNING_FOLDS = 3
_INVERSE_CURVATURES = (2, 8, 32, 128, 512)
_ACCURACY_TOLERANCE = 1e-7
_MAX_TUNING_ROWS = 50_000
_ITERATIVE_FEATURE_COUNTS = range(2048, 8193)


def fit_tuned_probes(
    name: str, runner: FitRunner, rows: Rows, class_indices: Tensor
) -> list[Learner]:
    """Fit a logistic and a ridge probe, each with a cross-validated penalty.

    The leave-one-out ridge penalty determines a short grid for the logistic probe, whose optimal
    penalty is smaller by about the mean curvature of its loss.

    Args:
        name: The name of the fits in timings and curves.
        runner: Runs the fits.
        rows: [n, d] features.
        class_indices: [n] true labels, or [n, k] label indicators.

    Returns:
        The fitted logistic probe and the fitted ridge probe.
    """
    targets = runner.task.make_hard_targets(class_indices)
    ridge = runner.fit(name, LinearProbe(Ridge()), rows, targets)
    grid = [factor / ridge.report["alpha"] for factor in _INVERSE_CURVATURES]
    standardize = ridge.report.get("standardized", False)
    solver = Logistic(grid if len(rows) > 1 else grid[0], _TUNING_FOLDS, 1e-6, standardize)
    return [runner.fit(name, LinearProbe(solver), rows, targets), ridge]


def fit_best_probe(name: str, runner: FitRunner, rows: Rows, class_indices: Tensor) -> Learner:
    """Fit the probe of `fit_tuned_probes` that has the higher cross-validated accuracy.

    With over 50,000 rows, a random 50,000 select the probe and its penalty, and all rows fit it.

    Args:
        name: The name of the fits in timings and curves.
        runner: Runs the fits.
        rows: [n, d] features.
        class_indices: [n] true labels, or [n, k] label indicators.

    Returns:
        The fitted probe; the logistic one if the accuracies are equal.
    """
    targets = runner.task.make_hard_targets(class_indices)
    if len(rows) > _MAX_TUNING_ROWS:
        indices = sample_indices(len(rows), _MAX_TUNING_ROWS)
        best = fit_best_probe(name, runner, rows.select(indices), class_indices[indices])
        return runner.fit(name, clone_with_chosen_penalty(best), rows, targets)
    logistic, ridge = fit_tuned_probes(name, runner, rows, class_indices)
    if len(rows) < 2:
        return logistic
    ridge_accuracy = _cross_validate_ridge(name, runner, ridge, rows, class_indices)
    logistic_accuracy = logistic.report["held_out_accuracy"]
    return ridge if ridge_accuracy > logistic_accuracy + _ACCURACY_TOLERANCE else logistic


def _cross_validate_ridge(
    name: str, runner: FitRunner, ridge: Learner, rows: Rows, class_indices: Tensor
) -> float:
    """Return the accuracy of `ridge`'s penalty on the folds of the logistic probe.

    With thousands of features, L-BFGS is several times faster than a covariance for each fold.
    """
    targets = runner.task.make_hard_targets(class_indices)
    design = FeatureDesign(rows, runner.data_device, runner.group)
    if design.feature_count in _ITERATIVE_FEATURE_COUNTS and len(rows) > design.feature_count:
        with runner.measure_time(name), devices.use_full_precision():
            scaling = ridge.report.get("standardized", False)
            scaled = design.standardize(True, scaling) if scaling else design
            report, _ = cross_validate(
                scaled.shift_to_origin(),
                targets.to(design.device, torch.float64),
                True,
                Squared(),
                [ridge.report["alpha"]],
                _TUNING_FOLDS,
            )
        return float(report["held_out_accuracy"])
    folds = select_scored_folds(targets, _TUNING_FOLDS)  # the folds of the logistic probe
    [fold_predictions] = predict_with_refits(name, runner, ridge, rows, targets, folds, rows)
    is_correct = [
        (predictions.class_indices == class_indices)[mask]
        for predictions, mask in zip(fold_predictions, folds, strict=True)
    ]
    return float(torch.cat(is_correct).double().mean())
