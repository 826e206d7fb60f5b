"""Grouping of finished jobs into settings, and detection of the swept keys."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from w2s_torch.reporting import formatting, headlines
from w2s_torch.reporting.headlines import Headline
from w2s_torch.reporting.inputs import InputVersion, identify_inputs
from w2s_torch.reporting.jobs import FinishedJob, Job, find_jobs, is_seed_key
from w2s_torch.reporting.setting_metrics import SettingMetrics
from w2s_torch.utils.errors import WARNING_PREFIX


@dataclass(frozen=True)
class SettingSummary:
    """Jobs that read the same input and whose configs differ only in seeds.

    Attributes:
        values: The value of each swept key.
        jobs: One job for each seed.
        metrics: Their aggregated metrics.
        input_version: The version of the input files that they read.
    """

    values: dict[str, Any]
    jobs: list[FinishedJob]
    metrics: SettingMetrics
    input_version: InputVersion

    @property
    def headline(self) -> Headline:
        """Whether the student beat the teacher in this setting."""
        return headlines.describe_setting(self.metrics)

    def format_label(self, excluded_key: str | None = None) -> str:
        """Format the swept values as `key=value` pairs, omitting `excluded_key`."""
        values = {key: value for key, value in self.values.items() if key != excluded_key}
        return formatting.format_assignments(values)


@dataclass(frozen=True)
class SweepSummary:
    """The jobs below a directory, grouped into settings.

    Attributes:
        jobs: All jobs, including those without a result.
        keys: The swept keys, which distinguish the settings.
        settings: The settings, sorted by their values, with the latest input version first.
        duplicates: Finished jobs with the same config and seeds as a later job. They are in no
            setting, because they are not independent samples.
        input_versions: The input version of each finished job, by job name.
    """

    jobs: list[Job]
    keys: list[str]
    settings: list[SettingSummary]
    duplicates: list[FinishedJob]
    input_versions: dict[str, InputVersion]

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read and group every job at or below `directory`."""
        jobs = find_jobs(directory)
        finished_jobs = [job for job in jobs if isinstance(job, FinishedJob)]
        versions = identify_inputs(finished_jobs)
        groups = _group_jobs(finished_jobs, versions)
        first_jobs = [group[0] for group in groups]
        input_keys = [] if all(version.is_latest for version in versions.values()) else ["inputs"]
        group_values = [
            {**job.settings, "folder": job.name, **dict.fromkeys(input_keys, version.label)}
            for job in first_jobs
            for version in [versions[job.name]]
        ]
        keys = _find_swept_keys(first_jobs, group_values, input_keys)
        settings = [
            SettingSummary(
                {key: values.get(key) for key in keys},
                group,
                SettingMetrics.from_runs(
                    [job.summary for job in group], _compute_test_row_overlap(group)
                ),
                versions[group[0].name],
            )
            for values, group in zip(group_values, groups, strict=True)
        ]
        settings.sort(
            key=lambda setting: (
                not setting.input_version.is_latest,
                [*map(_get_sort_key, setting.values.values())],
            )
        )
        grouped_names = {job.name for group in groups for job in group}
        duplicates = [job for job in finished_jobs if job.name not in grouped_names]
        return cls(jobs, keys, settings, duplicates, versions)

    @property
    def current_settings(self) -> list[SettingSummary]:
        """The settings on the latest version of their input. The headline describes only these."""
        return [setting for setting in self.settings if setting.input_version.is_latest]

    @property
    def failures(self) -> list[Job]:
        """The jobs without a result."""
        return [job for job in self.jobs if not isinstance(job, FinishedJob)]

    @property
    def arms(self) -> list[str]:
        """The arms that have an accuracy in at least one setting."""
        return list_arms(self.settings)

    @property
    def has_auc_pgr(self) -> bool:
        """Whether a setting has the AUROC of both its teacher and its ceiling."""
        return any({"weak", "ceiling"} <= setting.metrics.auc.keys() for setting in self.settings)

    @property
    def headline(self) -> Headline:
        """In how many of the current settings the student beat the teacher."""
        settings = self.current_settings
        if len(settings) == 1:
            return settings[0].headline
        if not self.jobs:  # a sweep of an experiment that writes only its own files
            return Headline("inconclusive", "These jobs wrote no result.json to summarize.")
        if not settings:
            return Headline("worse", "No job has a result.")
        return headlines.describe_settings([setting.metrics for setting in settings])

    def select_headline_setting(self) -> SettingSummary | None:
        """Return the current setting with the largest gain, or None if none has a gain.

        A significant gain ranks above any other, and a student at chance below any other. Among
        significant gains, a student that predicts as many classes as its teacher ranks first.
        """

        def get_rank(setting: SettingSummary) -> tuple[Any, ...]:
            metrics, is_significant = setting.metrics, setting.headline.outcome == "better"
            has_all_classes = is_significant and not metrics.fewer_classes_seeds
            return is_significant, not metrics.student_at_chance, has_all_classes, metrics.gain

        scored = (setting for setting in self.current_settings if setting.metrics.gain is not None)
        return max(scored, key=get_rank, default=None)

    def describe_input_versions(self) -> str | None:
        """Return a warning that lists the input versions, or None if no input changed."""
        counts = Counter(self.input_versions.values())
        if all(version.is_latest for version in counts):
            return None
        descriptions = "; ".join(
            f"{version.label}, {counts[version]:,} job{'s' * (counts[version] > 1)}, "
            f"last on {version.format_last_used()}"
            for version in sorted(counts, key=lambda version: -version.last_used)
        )
        return (
            f"These jobs read different or unrecorded versions of their input: {descriptions}. "
            "Versions are never pooled, and the headline describes only the latest."
        )

    def count_notes(self) -> list[tuple[str, int]]:
        """Return each note with its job count: warnings first, then by decreasing count."""
        finished_jobs = (job for job in self.jobs if isinstance(job, FinishedJob))
        counts = Counter(note for job in finished_jobs for note in job.summary.notes)
        return sorted(counts.most_common(), key=lambda item: not item[0].startswith(WARNING_PREFIX))

    def get_distinct_values(self, key: str) -> list[Any]:
        """Return the sorted values of the swept `key`."""
        return sorted({setting.values[key] for setting in self.settings}, key=_get_sort_key)


def list_arms(settings: Iterable[SettingSummary]) -> list[str]:
    """Return the arms that have an accuracy in at least one of `settings`."""
    return list(dict.fromkeys(arm for setting in settings for arm in setting.metrics.accuracy))


def _group_jobs(
    jobs: list[FinishedJob], versions: dict[str, InputVersion]
) -> list[list[FinishedJob]]:
    """Group the latest job of each config and input version by everything except its seeds.

    A run without a config forms its own group, because its data is unknown.
    """
    groups: dict[Any, dict[Any, FinishedJob]] = defaultdict(dict)
    for job in sorted(jobs, key=lambda job: job.finished_at):
        setting_key = job.name if job.summary.config is None else job.setting_key
        group_key = (setting_key, formatting.format_recipe(job.summary), versions[job.name])
        groups[group_key][frozenset(job.config.items())] = job
    return [sorted(group.values(), key=lambda job: job.name) for group in groups.values()]


def _find_swept_keys(
    jobs: list[FinishedJob], group_values: list[dict[str, Any]], required_keys: list[str]
) -> list[str]:
    """Return the overridden keys that vary, then the keys needed to distinguish all groups.

    `strong=ridge,sgd` is therefore one key, although it changes many config values.
    """

    def count_combinations(keys: list[str]) -> int:
        return len({tuple(values.get(key) for key in keys) for values in group_values})

    def select_varying(key_lists: Iterable[Iterable[str]]) -> list[str]:
        unique_keys = dict.fromkeys(key for key_list in key_lists for key in key_list)
        return [k for k in unique_keys if not is_seed_key(k) and count_combinations([k]) > 1]

    overrides = (["recipe"] if job.overrides is None else job.parsed_overrides for job in jobs)
    keys = select_varying(overrides) + required_keys
    if any("study.pair=" in item for job in jobs for item in job.overrides or ()):
        keys = select_varying([["data.weak.name", "data.strong.name"], keys])
    other_keys = [*(job.choices for job in jobs), *(job.settings for job in jobs), ["folder"]]
    for key in select_varying(other_keys):
        if count_combinations([*keys, key]) > count_combinations(keys):
            keys.append(key)
    return keys


def _get_sort_key(value: Any) -> tuple[int, Any]:
    return (0, value) if isinstance(value, int | float) else (1, str(value))


def _compute_test_row_overlap(jobs: list[FinishedJob]) -> float:
    """Return the mean fraction of test rows that two jobs share, or 1 if it is unknown."""
    if len(jobs) == 1:
        return 1.0
    test_rows = [rows for job in jobs if (rows := job.read_test_rows()) is not None and len(rows)]
    if len(test_rows) < len(jobs):
        return 1.0
    counts = np.unique(np.concatenate(test_rows), return_counts=True)[1]
    return float((counts * (counts - 1)).sum() / (counts.sum() * (len(jobs) - 1)))
