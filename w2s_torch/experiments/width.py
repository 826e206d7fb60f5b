"""`experiment=width`: the distance between a trained MLP and its linearization, by width."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import pandas as pd

from w2s_torch import FineTune, NTKHead, W2SData
from w2s_torch.learners import MLP
from w2s_torch.reporting.plots.network_figures import METRIC_LABELS
from w2s_torch.solvers import GradientDescent
from w2s_torch.utils.progress import track_progress


def measure_linearization_gap(
    data: W2SData,
    architecture: MLP,
    solver: GradientDescent,
    widths: Sequence[int],
    trials: int,
    **trainer: Any,
) -> pd.DataFrame:
    """Train an MLP and its linearization on the clean rows, by the same steps, at each width.

    Args:
        data: The rows. Only the strong view of the clean and test splits is used.
        architecture: The MLP, whose width and seed are replaced in each trial.
        solver: The solver of both fits. The linearization uses the network's learning rate.
        widths: The hidden widths.
        trials: The number of initializations at each width.
        **trainer: Settings of Lightning's `Trainer`.

    Returns:
        A row for each (width, trial), with the linearization metrics of `FineTune.report` and
        `trained_gap` = |f − f_lin| / |f_lin| on the test rows.
    """
    problem = (data.clean.strong, data.task.make_hard_targets(data.clean_labels), data.task)
    records = []
    for width, trial in track_progress(list(product(widths, range(trials))), "Widths"):
        network = replace(architecture, width=width, seed=architecture.seed * trials + trial)
        finetuned = FineTune(network, solver).fit_targets(*problem, **trainer)
        matched_solver = replace(solver, lr=finetuned.report["lr"])
        linearized = NTKHead(network, matched_solver, offset=True).fit_targets(*problem, **trainer)
        scores, linear_scores = (
            head.compute_scores(data.test.strong, **trainer) for head in (finetuned, linearized)
        )
        gap = float((scores - linear_scores).norm() / linear_scores.norm())
        report = {"trained_gap": gap, **finetuned.report}
        metrics = {name: report[name] for name in METRIC_LABELS}
        records.append({"width": width, "trial": trial, **metrics})
    return pd.DataFrame(records).set_index(["width", "trial"])
