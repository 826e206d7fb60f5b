"""Methods in which one student labels the pool for the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from w2s_torch.data.choices import Choices
from w2s_torch.data.targets import Targets
from w2s_torch.evaluation.predictions import Predictions
from w2s_torch.learners import Learner, LinearProbe
from w2s_torch.loop.method import Method, MethodInput, MethodOutput
from w2s_torch.solvers import FeatureDesign, Ridge
from w2s_torch.solvers.class_prior import assign_labels
from w2s_torch.utils.errors import InputError, check_count

_LINK_PENALTIES = (1e-3, 1e-4)


@dataclass(frozen=True)
class SelfTraining(Method):
    """Fit the student on the pseudolabels, then refit it from scratch on its own hard labels.

    Attributes:
        rounds: The number of refits.
        keep_shares: Offset each round's scores so that its labels match the teacher's class prior.
            Without that, the frequency of the minority classes tends to fall in every round.
            A choice task has no class prior, and so no offset.

    Raises:
        InputError: `rounds` is not a positive integer.
    """

    stored_name = "SelfTraining"

    rounds: int = 3
    keep_shares: bool = True

    def __post_init__(self) -> None:
        check_count("rounds", self.rounds)

    def fit_student(self, inputs: MethodInput, strong: Learner) -> MethodOutput:
        """Fit `rounds` + 1 copies of `strong`, and return the last; see `Method.fit_student`."""
        runner, rows, targets = inputs.runner, inputs.pool.strong, inputs.targets
        class_prior, task_type = targets.values.mean(0), targets.task_type
        for round_index in range(self.rounds):
            student = runner.fit(f"round_{round_index}", strong, rows, targets)
            scores = runner.compute_scores(student, rows)
            if self.keep_shares:
                targets = Targets(assign_labels(scores, class_prior, task_type), task_type)
            else:
                targets = Targets(task_type.to_hard_targets(scores), task_type)
        return MethodOutput(runner.fit("student", strong, rows, targets))


@dataclass(frozen=True)
class Chain(Method):
    """Bootstrapping (Burns et al., 2023): each student labels the pool for a stronger one.

    Attributes:
        links: The learners between the teacher and the strong one, weakest first. They take the
            strong view. By default they are two ridge probes, with penalties of 10⁻³ and 10⁻⁴
            times Σ|xᵢ − mean|², after standardizing columns of mixed scales.

    Raises:
        InputError: `links` is not a non-empty sequence of learners, or None.
    """

    stored_name = "Chain"

    links: Sequence[Learner] | None = None

    def __post_init__(self) -> None:
        is_list = isinstance(self.links, Sequence) and len(self.links) > 0
        if self.links is not None and not (
            is_list and all(isinstance(link, Learner) for link in self.links)
        ):
            raise InputError("links must be a list of learners, weakest first, or None.")

    def describe(self) -> dict[str, Any]:
        """Return the stored class name and the description of each link."""
        return {"type": "Chain", "links": self.links and [link.describe() for link in self.links]}

    def get_learners(self, strong: Learner) -> tuple[Learner, ...]:
        """Return the links, with a ridge probe standing for the default ones, and `strong`."""
        return (*(self.links or [LinearProbe(Ridge())]), strong)

    def fit_student(self, inputs: MethodInput, strong: Learner) -> MethodOutput:
        """Fit the links and then `strong`. The links are returned as `link_1`, `link_2`, …."""
        runner, rows, targets = inputs.runner, inputs.pool.strong, inputs.targets
        fitted_links = {}
        for index, link in enumerate(self.links or _build_default_links(inputs), 1):
            name = f"link_{index}"
            fitted = fitted_links[name] = runner.fit(name, link, rows, targets)
            predictions = Predictions.from_scores(fitted, runner.compute_scores(fitted, rows))
            targets = predictions.to_targets(inputs.pseudolabels)
        student = runner.fit("student", strong, rows, targets)
        return MethodOutput(student, extra_students=fitted_links)


def _build_default_links(inputs: MethodInput) -> list[Learner]:
    rows, group, device = inputs.pool.strong, inputs.runner.group, inputs.runner.data_device
    if isinstance(rows, Choices):
        design = FeatureDesign(rows.flat, device, group).center_choices(rows.layout)
    else:
        design = FeatureDesign(rows, device, group)
    design = design.standardize(center=True)
    row_weights = torch.ones(len(design), device=device)
    variance = design.compute_total_variance(row_weights, 1, center=True) or 1.0
    return [LinearProbe(Ridge(factor * variance, design.scaling)) for factor in _LINK_PENALTIES]
