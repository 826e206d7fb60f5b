"""Evaluation of the fitted arms of one run, as a `RunSummary`."""

import platform
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from w2s_torch.data.choices import Choices
from w2s_torch.data.module import W2SData
from w2s_torch.data.task_type import TaskType
from w2s_torch.evaluation import chance, choices, intervals, metrics, objective, spectra
from w2s_torch.evaluation.predictions import Predictions
from w2s_torch.evaluation.summary import (
    FORMAT,
    AllTestRows,
    ArmSummary,
    RowCounts,
    RunSummary,
    TaskSummary,
)
from w2s_torch.learners import Learner
from w2s_torch.theory import ARMS
from w2s_torch.utils.errors import WARNING_PREFIX

_NULLABLE_FIELDS: dict[str, Any] = dict.fromkeys(
    ("gain", "gain_interval", "pgr", "pgr_interval", "pgr_reliable", "agreement", "errors")
)
_PACKAGES = ("w2s_torch", "torch", "lightning", "numpy")
_SIZE_TOLERANCE = 0.15
_NO_TEST_LABELS = "No test row has a true label, so accuracy cannot be measured."


def evaluate_arms(
    data: W2SData,
    learners: Mapping[str, Learner],
    predict: Callable[[str, str], Predictions],
    notes: Sequence[str] = (),
) -> RunSummary:
    """Score every arm on the same test rows, or exactly if the data has an exact evaluator.

    Args:
        data: The splits and their true labels.
        learners: The fitted learners by arm name. `student` is required. `weak` is absent if the
            data holds the teacher's outputs.
        predict: Returns the predictions for a split's name and an arm's name, on the CPU.
        notes: Messages from the earlier stages.

    Returns:
        A summary with a reason for every null. The caller records how the student was trained:
        `method` and `pseudolabels` are "unknown", and `curves` and `timings` are empty.
    """
    summary = _build_empty_summary(data, learners, notes)
    exact_entries = data.exact_evaluator.compute_metrics(learners) if data.exact_evaluator else {}
    summary.exact = "accuracy" in exact_entries
    if summary.exact:
        _merge_entries(summary, intervals.summarize_exact_accuracy(exact_entries["accuracy"]))
    else:
        if len(data.test):
            _add_test_metrics(
                summary, data, {arm: predict("test", arm) for arm in ("weak", *learners)}
            )
        _add_class_counts(summary, predict, "test" if len(data.test) else "pool")
    _merge_entries(summary, exact_entries)
    objective.add_objective(summary, data, predict)
    _add_null_reasons(summary, data)
    at_chance = chance.estimate_at_chance(summary) if summary.exact else summary.student_at_chance
    chance.mark_at_chance(summary, at_chance)
    return summary


def add_theory(summary: RunSummary, data: W2SData, learners: Mapping[str, Learner]) -> None:
    """Set `summary.theory` for a student fitted by `Plain`, if `data` has an exact evaluator."""
    if data.exact_evaluator and summary.sizes.held_out:
        _set_entry(summary, "theory", None, "The formulas assume that no pool row is held out.")
    elif data.exact_evaluator and "weak" in learners:
        theory = data.exact_evaluator.predict_theory(
            learners["weak"], learners["student"], summary.pseudolabels
        )
        _set_entry(summary, "theory", theory, "The formulas do not cover these learners or labels.")


def add_spectrum(summary: RunSummary, data: W2SData, device: torch.device) -> None:
    """Compute `summary.spectrum` on `device`; it is null unless the pool holds embeddings."""
    spectrum = None
    if not data.exact_evaluator:
        spectrum = spectra.describe_spectra(
            data.pool.weak, data.pool.strong, len(data.clean), device
        )
    _set_entry(summary, "spectrum", spectrum, "It is measured on embeddings only.")


def mark_clean_ceiling(summary: RunSummary) -> None:
    """Record that the ceiling was fitted on the clean rows, and note if the pool's size differs."""
    summary.ceiling_split, sizes = "clean", summary.sizes
    if "ceiling" in summary.arms and abs(sizes.m - sizes.n) > _SIZE_TOLERANCE * sizes.n:
        summary.notes.append(
            f"{WARNING_PREFIX}The ceiling was fitted on the {sizes.n:,} clean rows, and the "
            f"student on {sizes.m:,} pool rows, so PGR also reflects that difference. "
            "Set data.n and data.m equal."
        )


def find_missing_labels_reason(data: W2SData, arm: str) -> str | None:
    """Return why `data` lacks the true labels to fit a reference `arm`, or None if it has them."""
    if arm == "ceiling" and (data.ground_truth.pool < 0).any():
        return "Not every pool row has a true label, so there is no ceiling and no PGR."
    if arm == "strong_clean" and not len(data.clean):
        return "There are no clean rows."
    return None


def _build_empty_summary(
    data: W2SData, learners: Mapping[str, Learner], notes: Sequence[str]
) -> RunSummary:
    return RunSummary(
        format=FORMAT,
        accuracy=dict.fromkeys(ARMS),
        **_NULLABLE_FIELDS,
        reasons={},
        notes=[*data.notes, *notes],
        sizes=RowCounts(n=len(data.clean), m=len(data.pool), n_test=len(data.test)),
        exact=False,
        task=TaskSummary(kind=data.task.kind, classes=list(data.task.classes)),
        pseudolabels="unknown",
        method={"type": "unknown"},
        arms={
            arm: ArmSummary(learner=learner.describe(), report=learner.report)
            for arm, learner in learners.items()
        },
        data=data.metadata,
        curves={},
        timings={},
        versions={"python": platform.python_version()}
        | {name: version(name) for name in _PACKAGES},
    )


def _add_test_metrics(
    summary: RunSummary, data: W2SData, predictions: Mapping[str, Predictions]
) -> None:
    """Score the arms on `metrics.find_scored_rows`, and fill `all_test_rows` if those are fewer."""
    labels = data.ground_truth.test.numpy()
    indices = {arm: values.class_indices.numpy() for arm, values in predictions.items()}
    summary.agreement = metrics.compute_agreement(indices["weak"], indices["student"])
    is_labeled = metrics.find_labeled_rows(labels)
    is_scored = metrics.find_scored_rows(labels, indices["weak"])
    if not is_scored.any():
        return

    def compute_metrics(rows: np.ndarray) -> dict[str, Any]:
        arms = [arm for arm in indices if metrics.find_labeled_rows(indices[arm][rows]).all()]
        binary_scores = {
            arm: predictions[arm].scores[:, 0].nan_to_num().double().numpy()[rows]
            for arm in (arms if data.task.type is TaskType.BINARY else ())
        }
        selected = {arm: indices[arm][rows] for arm in arms}
        entries = metrics.compute_metrics(labels[rows], selected, binary_scores)
        if isinstance(questions := data.test.strong, Choices):
            scores = {arm: predictions[arm].scores.double().numpy()[rows] for arm in arms}
            counts = questions.layout.counts.numpy()[rows]
            entries = choices.replace_class_metrics(entries, labels[rows], counts, scores)
        return entries

    _merge_entries(summary, compute_metrics(is_scored))
    summary.student_at_chance = chance.is_at_chance(
        labels[is_scored], indices["student"][is_scored]
    )
    if isinstance(data.test.strong, Choices):
        counts = data.test.strong.layout.counts.numpy()[is_scored]
        summary.student_at_chance = choices.is_at_chance(summary.accuracy["student"], counts)
    summary.sizes.scored, labeled_count = int(is_scored.sum()), int(is_labeled.sum())
    if unlabeled_count := len(labels) - labeled_count:
        summary.notes.append(
            f"{unlabeled_count:,} of {len(labels):,} test rows are left out for every arm, "
            "because they have no label."
        )
    if abstention_count := labeled_count - summary.sizes.scored:
        entries = compute_metrics(is_labeled)
        del entries["reasons"]
        summary.all_test_rows = AllTestRows.from_dict({"rows": labeled_count, **entries})
        summary.notes.append(
            f"The teacher abstains on {abstention_count:,} of {labeled_count:,} labeled test rows. "
            "The gain and PGR compare the arms on the others. The student and its references "
            f"are also scored on all {labeled_count:,}."
        )


def _add_class_counts(
    summary: RunSummary, predict: Callable[[str, str], Predictions], split_name: str
) -> None:
    """Set `predicted_classes`, and add a note for each of the two arms that has ties."""
    summary.predicted_classes = {}
    for arm, role in (("weak", "teacher"), ("student", "student")):
        predictions = predict(split_name, arm)
        if predictions.task.type.has_class_prior:
            summary.predicted_classes[arm] = metrics.count_predicted_classes(
                predictions.class_indices[predictions.is_labeled].numpy()
            )
        if tie_count := int(predictions.tied_rows.sum()):
            summary.notes.append(
                f"The {role} ties between classes on {tie_count:,} of {len(predictions.scores):,} "
                f"{split_name} rows. A seeded draw among the tied classes gives its label there."
            )


def _add_null_reasons(summary: RunSummary, data: W2SData) -> None:
    accuracy, reasons = summary.accuracy, summary.reasons
    for arm in (arm for arm in ARMS if accuracy[arm] is None):
        if accuracy["student"] is None:
            reason = _NO_TEST_LABELS
        elif arm == "weak":
            reason = "The teacher abstains on every labeled test row."
        else:
            reason = find_missing_labels_reason(data, arm) or (
                f"The {arm} arm was skipped. Add it to arms to fit it."
            )
        reasons[f"accuracy.{arm}"] = reason
    if accuracy["ceiling"] is None:
        reasons["pgr"] = reasons["pgr_interval"] = reasons["accuracy.ceiling"]
    default_reason = reasons.get("accuracy.weak") or reasons.get("pgr", _NO_TEST_LABELS)
    for name in _NULLABLE_FIELDS:
        if getattr(summary, name) is None:
            reasons.setdefault(name, default_reason)


def _merge_entries(summary: RunSummary, entries: Mapping[str, Any]) -> None:
    summary.update(
        entries,
        accuracy=summary.accuracy | entries.get("accuracy", {}),
        reasons=summary.reasons | entries.get("reasons", {}),
    )


def _set_entry(summary: RunSummary, key: str, value: Any, null_reason: str) -> None:
    summary[key] = value
    if value is None:
        summary.reasons[key] = null_reason
