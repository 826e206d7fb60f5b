"""The adapter with which gradient descent trains a model of single choices on whole questions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from w2s_torch.data.choice_layout import ChoiceLayout
from w2s_torch.data.targets import Targets
from w2s_torch.data.task_type import PADDING_SCORE, TaskType
from w2s_torch.learners.scorers import ParameterGroups, Scorer
from w2s_torch.solvers import GradientDescent


class ChoiceScorer:
    """Maps a batch of questions to [b, k] scores, by running `scorer` on all of their choices.

    The choices of a question are consecutive in one batch, so a causal model runs its prompt once.

    Args:
        scorer: A module with one output, whose rows are the N choices.
        targets: Their [N, 1] targets, from `Targets.flatten_choices`.
    """

    def __init__(self, scorer: Scorer, targets: Targets) -> None:
        assert targets.choices is not None
        self._scorer, self._layout = scorer, targets.choices
        self._flat_targets = replace(targets, task_type=TaskType.CHOICE)

    def load_inputs(self, index_batches: Sequence[Tensor]) -> Iterator[tuple[ChoiceLayout, Any]]:
        """Yield the layout and the inputs of the choices, for each tensor of question indices."""
        selections = list(map(self._layout.select, index_batches))
        inputs = self._scorer.load_inputs([indices for _, indices in selections])
        return zip((layout for layout, _ in selections), inputs, strict=True)

    def __call__(self, batch: tuple[ChoiceLayout, Any]) -> Tensor:
        """Return the [b, k] scores, with `PADDING_SCORE` where a question has fewer choices."""
        layout, inputs = batch
        scores = self._scorer(inputs)[:, 0]
        return layout.pad(
            scores.to(torch.promote_types(scores.dtype, torch.float32)), PADDING_SCORE
        )

    def build_parameter_groups(
        self, solver: GradientDescent, targets: Targets, indices: Tensor, update_size: int
    ) -> ParameterGroups:
        """Return the scorer's groups; the arguments count questions.

        SGD's measured rate is stable for the mean loss of a choice. A question's loss sums over
        its choices, so the rate is divided by their mean number.
        """
        flat_indices = self._layout.select(indices)[1]
        mean_count = len(flat_indices) / len(indices)
        groups = self._scorer.build_parameter_groups(
            solver, self._flat_targets, flat_indices, round(update_size * mean_count)
        )
        if solver.lr is None and solver.optimizer == "sgd":
            groups[0]["lr"] /= mean_count
        return groups
