"""The first sentence of a report, which states whether the student beat the teacher."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from w2s_torch.evaluation.chance import AT_CHANCE_REASON
from w2s_torch.evaluation.seeds import predicts_fewer_classes
from w2s_torch.evaluation.summary import RunSummary
from w2s_torch.reporting.formatting import ZERO_TOLERANCE, format_percent, format_points
from w2s_torch.reporting.setting_metrics import SettingMetrics

type Outcome = Literal["better", "worse", "inconclusive"]


class Headline(NamedTuple):
    """A comparison of the student with the teacher.

    Attributes:
        outcome: `better` or `worse` if the difference is significant. A student at chance is
            `worse`, whatever its gain.
        text: One or more sentences.
    """

    outcome: Outcome
    text: str


def describe_gain(gain: float | None, interval: Sequence[float] | None, is_exact: bool) -> Headline:
    """Describe a gain. It is significant only if its interval excludes zero.

    Args:
        gain: Student accuracy minus teacher accuracy.
        interval: Its 95% interval.
        is_exact: Whether the accuracies are population values. Without an interval, such a gain
            describes only its own seed.

    Returns:
        The headline.
    """
    if gain is None:
        return Headline("inconclusive", "The student was not compared with the teacher.")
    if abs(gain) < ZERO_TOLERANCE:
        return Headline("inconclusive", "The student ties with the teacher.")
    size = f"{format_points(abs(gain), signed=False)} points"
    if interval is None and is_exact:
        verb = "beat" if gain > 0 else "is behind"
        text = f"On this one seed, the student {verb} the teacher by {size}."
        return Headline("inconclusive", text)
    if interval and interval[0] > 0:
        return Headline("better", f"The student beat the teacher by {size}.")
    if interval and interval[1] < 0:
        return Headline("worse", f"The student is behind the teacher by {size}.")
    side = "above" if gain > 0 else "below"
    text = f"The student is {size} {side} the teacher, which is not significant."
    return Headline("inconclusive", text)


def describe_run(summary: RunSummary) -> Headline:
    """Return the headline of one run, with the class counts if its student predicts fewer."""
    outcome, text = _describe_student(summary)
    if summary.accuracy["student"] is None and (estimate := summary.get("cross_validation")):
        accuracy = format_percent(estimate["accuracy"]["student"])
        text = f"The student's cross-validated accuracy is {accuracy}."
    if (counts := summary.predicted_classes) and predicts_fewer_classes(summary):
        unit = "non-constant labels" if summary.task.kind == "multilabel" else "classes"
        text += (
            f" It predicts fewer {unit} than the teacher: "
            f"only {counts['student']:,}, against {counts['weak']:,}."
        )
    return Headline(outcome, text)


def describe_setting(metrics: SettingMetrics) -> Headline:
    """Return the headline of one setting, with the number of seeds that each caveat applies to."""
    outcome, text = _describe_student(metrics)
    if metrics.chance_seeds and not metrics.student_at_chance:
        text += f" It is at chance on {metrics.chance_seeds} of {metrics.seeds} seeds."
    if count := metrics.fewer_classes_seeds:
        seeds = f" on {count} of {metrics.seeds} seeds" if metrics.seeds > 1 else ""
        text += f" It predicts fewer classes than the teacher{seeds}."
    return Headline(outcome, text)


def describe_settings(settings: Sequence[SettingMetrics]) -> Headline:
    """Return the headline of several `settings`, which counts their outcomes."""
    outcome, text = _count_outcomes(settings)
    if count := sum(metrics.student_at_chance for metrics in settings):
        text += f" It is at chance in {count} of {len(settings)}."
    if count := sum(metrics.fewer_classes_seeds > 0 for metrics in settings):
        text += f" It predicts fewer classes than the teacher in {count} of {len(settings)}."
    return Headline(outcome, text)


def _describe_student(metrics: RunSummary | SettingMetrics) -> Headline:
    headline = describe_gain(metrics.gain, metrics.gain_interval, metrics.exact)
    if not metrics.student_at_chance:
        return headline
    if metrics.gain is None or headline.outcome != "worse":
        return Headline("worse", AT_CHANCE_REASON)
    deficit = format_points(-metrics.gain, signed=False)
    return Headline("worse", f"{AT_CHANCE_REASON} It is {deficit} points below the teacher.")


def _count_outcomes(settings: Sequence[SettingMetrics]) -> Headline:
    scored = [metrics for metrics in settings if metrics.gain is not None]
    if not scored:
        return describe_gain(None, None, is_exact=False)
    intervals = [metrics.gain_interval for metrics in scored if metrics.gain_interval]
    if not intervals:
        ahead_count = sum((m.gain or 0) > 0 and not m.student_at_chance for m in scored)
        text = (
            f"With one seed for each setting, the student is above the teacher in {ahead_count} "
            f"of {len(scored)} settings."
        )
        return Headline("inconclusive", text)
    outcomes = [_describe_student(metrics).outcome for metrics in scored]
    better_count, behind_count = outcomes.count("better"), sum(high < 0 for _, high in intervals)
    text = (
        f"The student significantly beat the teacher in {better_count or 'none'} of "
        f"{len(scored)} settings"
    )
    text += f", and is behind it in {behind_count}." if behind_count else "."
    if bool(better_count) == ("worse" in outcomes):
        return Headline("inconclusive", text)
    return Headline("better" if better_count else "worse", text)
