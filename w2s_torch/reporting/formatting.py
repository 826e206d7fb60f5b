"""Formatting of numbers, config values, arms and learners as text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from w2s_torch.evaluation.summary import RowCounts, RunSummary
from w2s_torch.reporting.plots import style
from w2s_torch.utils.errors import WARNING_PREFIX

MISSING = "–"
ZERO_TOLERANCE = 1e-12
_ARM_LABELS = {**style.ARM_LABELS, "student_none": "student, no true labels"}


def format_points(difference: float | None, signed: bool = True) -> str:
    """Format a difference of accuracies in percentage points, with two decimals below 1 point."""
    if difference is None:
        return MISSING
    if abs(difference) < ZERO_TOLERANCE:
        return "0"
    decimals = 2 if abs(difference) < 0.00995 else 1
    return _use_minus_sign(f"{100 * difference:{'+' if signed else ''}.{decimals}f}")


def format_percent(fraction: float | None) -> str:
    """Format a fraction as a percentage with one decimal."""
    return MISSING if fraction is None else f"{fraction:.1%}"


def format_ratio(value: float | None) -> str:
    """Format a PGR with two decimals."""
    return MISSING if value is None else _use_minus_sign(f"{value:.2f}")


def format_number(value: Any) -> str:
    """Format a number with three significant digits, or as an integer from 1,000 up."""
    if value is None:
        return MISSING
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    return _use_minus_sign(f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.3g}")


def format_estimate(value: float | None, interval: Sequence[float] | None, spec: str) -> str:
    """Format `value [low, high]` with the format specifier `spec`; `interval` may be None."""
    if value is None:
        return MISSING
    bounds = f" [{interval[0]:{spec}}, {interval[1]:{spec}}]" if interval else ""
    return f"{value:{spec}}{bounds}"


def format_setting(value: Any) -> str:
    """Format a config value as on the command line, and a w2s_torch class without its module."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    text = str(value)
    return text.rpartition(".")[2] if text.startswith("w2s_torch.") else text


def format_assignments(values: dict[str, Any]) -> str:
    """Format config `values` as space-separated `key=value` pairs."""
    return " ".join(f"{key}={format_setting(value)}" for key, value in values.items())


def format_arm(arm: str) -> str:
    """Return the label of `arm` in figures and tables."""
    return _ARM_LABELS.get(arm, arm.replace("_", " "))


def format_learner(description: dict[str, Any]) -> str:
    """Format the head, solver and loss in the output of `Learner.describe`."""
    solver = description["settings"].get("solver") or {}
    parts = (description["head"], solver.get("type"), (solver.get("loss") or {}).get("type"))
    return " · ".join(filter(None, parts))


def format_recipe(summary: RunSummary) -> str:
    """Format a run's method, student learner and pseudolabel type, as a key for grouping runs."""
    method = summary.method
    if "use_clean" in method:  # `auto` selects its own learner and pseudolabels
        return f"{method['type']} · use_clean={method['use_clean']}"
    student = format_learner(summary.arms["student"].learner)
    return f"{method['type']} · {student} · {summary.pseudolabels} pseudolabels"


def format_clean_size(sizes: RowCounts) -> str:
    """Format the count of rows whose true labels were used for fitting or for the objective."""
    if not sizes.n_validation:
        return f"{sizes.n:,} clean rows"
    return (
        f"{sizes.labels_used:,} true labels ({sizes.n:,} clean, {sizes.n_validation:,} validation)"
    )


def format_objective(summary: RunSummary) -> str | None:
    """Format a run's objective as a sentence, or return None if it has none."""
    if summary.objective is None:
        return summary.reasons.get("objective")
    if row_count := summary.sizes.n_validation:
        description = f"error rate on {row_count:,} validation rows"
    else:
        description = f"loss on {summary.sizes.held_out:,} held-out pseudolabels"
    return f"Objective: {summary.objective:.4f}, the student's {description}."


def format_pool_size(sizes: RowCounts) -> str:
    """Format the pseudolabeled row count, or the pool's if the student was fitted elsewhere."""
    if not sizes.pseudolabelled:
        return f"{sizes.m:,} pool rows"
    return f"{sizes.pseudolabelled:,} pseudolabeled rows"


def format_cross_validation(estimate: Mapping[str, Any]) -> str:
    """Format the `cross_validation` entry of a summary, one sentence in each line."""
    student, teacher = (
        format_estimate(estimate["accuracy"][arm], estimate["accuracy_interval"][arm], ".3f")
        for arm in ("student", "weak")
    )
    text = (
        f"{estimate['folds']}-fold cross-validation on {estimate['row_count']:,} clean rows, with "
        f"95% intervals: the student's accuracy is {student}."
    )
    if estimate["gain"] is None:
        return text
    gain = format_estimate(estimate["gain"], estimate["gain_interval"], "+.3f")
    return (
        f"{text}\nOn the {estimate['compared_row_count']:,} rows that the teacher labels, the "
        f"teacher's accuracy is {teacher} and the gain is {gain}."
    )


def split_note(note: str) -> tuple[str, str]:
    """Return the level, `warning` or `note`, and the text of an entry of a summary's `notes`."""
    text = note.removeprefix(WARNING_PREFIX)
    return "note" if text == note else "warning", text


def replace_unprintable(text: object) -> str:
    """Return `str(text)` with each control or other unprintable character replaced by a space."""
    return "".join(character if character.isprintable() else " " for character in str(text))


def truncate_text(text: object, width: int) -> str:
    """Return `text` as one line of at most `width` characters, eliding its middle if necessary."""
    line, prefix_length = replace_unprintable(text), width // 3
    if len(line) <= width:
        return line
    return f"{line[:prefix_length]}…{line[prefix_length + 1 - width :]}"


def _use_minus_sign(text: str) -> str:
    return text.replace("-", "−", 1) if text.startswith("-") else text
