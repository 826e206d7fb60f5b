"""Cross-validation refits of a fitted learner, with its selected hyperparameters fixed."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from w2s_torch.data.rows import Rows
from w2s_torch.data.targets import Targets
from w2s_torch.data.task import Task
from w2s_torch.evaluation.predictions import Predictions
from w2s_torch.learners import Learner, LinearProbe
from w2s_torch.loop.runner import FitRunner
from w2s_torch.solvers import FeatureDesign, Logistic, Solution
from w2s_torch.utils.distributed import ProcessGroup

_TOLERANCE = 1e-6


def clone_with_chosen_penalty(learner: Learner) -> Learner:
    """Return an unfitted copy of a fitted `learner`, with its penalty and column scaling fixed."""
    clone = learner.clone()
    clone.solver = learner.solver.fix_choices(learner.report)
    return clone


def refit_probe(
    probe: Learner, rows: Rows, targets: Targets, folds: Sequence[Tensor], runner: FitRunner
) -> list[Solution]:
    """Refit a probe without each fold, by calling its solver directly.

    Args:
        probe: A `LinearProbe` that was fitted on `rows` and `targets`.
        rows: [n, d] features.
        targets: [n, k] targets.
        folds: An [n] mask of the rows to exclude, for each fold.
        runner: Gives the device, and the processes that share each pass over the rows.

    Returns:
        The solution for each fold, on `runner.data_device`.
    """
    solver = clone_with_chosen_penalty(probe).solver
    if isinstance(solver, Logistic):
        solver = replace(solver, tolerance=_TOLERANCE)
    return [
        solver.solve(
            FeatureDesign(rows.select(~mask), runner.data_device, runner.group),
            targets.select(~mask),
            probe.has_bias,
        )
        for mask in folds
    ]


def predict_with_refits(
    name: str,
    runner: FitRunner,
    learner: Learner,
    rows: Rows,
    targets: Targets,
    folds: Sequence[Tensor],
    *queries: Rows,
) -> list[list[Predictions]]:
    """Refit a learner without each fold, and predict with each refit.

    Args:
        name: The name of the fits in timings and curves.
        runner: Runs the fits.
        learner: A learner that was fitted on `rows` and `targets`.
        rows: The n training rows.
        targets: [n, k] targets.
        folds: An [n] mask of the rows to exclude, for each fold.
        *queries: The sets of rows to predict.

    Returns:
        The predictions, indexed by query and then by fold, on `runner.data_device`.
    """
    if not isinstance(learner, LinearProbe) or learner.is_gradient_trained:
        clone = clone_with_chosen_penalty(learner)
        fits = [
            runner.fit(name, clone, rows.select(~mask), targets.select(~mask)) for mask in folds
        ]
        return [
            [Predictions.from_scores(fit, runner.compute_scores(fit, query)) for fit in fits]
            for query in queries
        ]
    with runner.measure_time(name):  # a Trainer's overhead would exceed the cost of these fits
        solutions = refit_probe(learner, rows, targets, folds, runner)
        return [
            _predict_solutions(runner.task, solutions, query, runner.group) for query in queries
        ]


def _predict_solutions(
    task: Task, solutions: list[Solution], rows: Rows, group: ProcessGroup
) -> list[Predictions]:
    """Predict with all `solutions` in one pass over `rows`."""
    weights = torch.cat([solution.weights.double() for solution in solutions], 1)
    design = FeatureDesign(rows, weights.device, group).with_options(torch.float64)
    products = design.forward(weights, weights.shape[1]).split(task.outputs, 1)
    predictions = []
    for product, solution in zip(products, solutions, strict=True):
        scores = (product + solution.bias).float()
        probabilities = task.to_probabilities(scores, solution.linear_link)
        predictions.append(Predictions(task, scores, probabilities))
    return predictions
