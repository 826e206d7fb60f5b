"""The coverage, agreement and accuracy of each of several label sources."""

from collections.abc import Sequence

import torch
from torch import Tensor

from w2s_torch.data.module import W2SData
from w2s_torch.data.task_type import TaskType
from w2s_torch.evaluation.predictions import Predictions
from w2s_torch.evaluation.summary import LabelSourcesSummary, SourceSummary


def summarize_label_sources(
    data: W2SData, majority_vote: Predictions, weights: Sequence[float] | None
) -> LabelSourcesSummary:
    """Compute the statistics of the sources in `data`. A tie counts as a uniform draw.

    Args:
        data: Splits that have `source_outputs`.
        majority_vote: The majority vote on the test rows.
        weights: [sources] the label model's weights; None if the teacher is the majority vote.

    Returns:
        The `label_sources` entry of the summary.
    """
    class_count, truth = len(data.task.classes), data.ground_truth
    pool_outputs, clean_outputs, test_outputs = (
        split.source_outputs for split in (data.pool, data.clean, data.test)
    )
    assert pool_outputs is not None and clean_outputs is not None and test_outputs is not None
    labels = torch.cat([data.clean_labels, truth.pool, truth.test])
    labeled_outputs = torch.cat([clean_outputs, pool_outputs, test_outputs])[labels >= 0]
    labels = labels[labels >= 0]
    totals = torch.zeros(len(data.pool), class_count, dtype=torch.float64)
    vote_counts = torch.zeros(len(data.pool), dtype=torch.long)
    for outputs in pool_outputs.unbind(1):
        rows, probabilities = _select_votes(outputs, class_count)
        totals[rows] += probabilities
        vote_counts[rows] += 1

    to_hard_targets, sources = TaskType.MULTICLASS.to_hard_targets, {}
    for index, name in enumerate(data.source_names):
        rows, probabilities = _select_votes(pool_outputs[:, index], class_count)
        is_agreeing = to_hard_targets(probabilities) * to_hard_targets(totals[rows] - probabilities)
        labeled_rows, probabilities = _select_votes(labeled_outputs[:, index], class_count)
        is_correct = to_hard_targets(probabilities).gather(1, labels[labeled_rows, None])
        sources[name] = SourceSummary(
            coverage=len(rows) / len(data.pool),
            agreement=_compute_mean(is_agreeing.sum(1)[vote_counts[rows] > 1]),
            accuracy=_compute_mean(is_correct),
            labeled_rows=len(labeled_rows),
            weight=None if weights is None else weights[index],
        )
    is_scored = majority_vote.is_labeled & (truth.test >= 0)
    is_correct = majority_vote.class_indices == truth.test
    return LabelSourcesSummary(
        aggregation="majority_vote" if weights is None else "label_model",
        coverage=float((vote_counts > 0).double().mean()),
        majority_vote_accuracy=_compute_mean(is_correct[is_scored]),
        sources=sources,
    )


def _select_votes(outputs: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Return the [v] rows on which one source votes, and its [v, k] float64 probabilities."""
    if outputs.is_floating_point():
        rows = outputs[:, 0].isfinite().nonzero()[:, 0]
        return rows, outputs[rows].double()
    rows = (outputs >= 0).nonzero()[:, 0]
    return rows, TaskType.MULTICLASS.encode_indices(outputs[rows], class_count).double()


def _compute_mean(values: Tensor) -> float | None:
    return float(values.double().mean()) if len(values) else None
