"""A model's scores and probabilities on a set of rows, with abstentions and ties."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from w2s_torch.data.targets import Targets
from w2s_torch.data.task import Task
from w2s_torch.learners import Learner

PSEUDOLABELS = ("hard", "soft", "logits")
_TIE_SEED = 7919  # not 0, whose stream also draws splits and synthetic labels


@dataclass(frozen=True)
class Predictions:
    """The outputs of one model on n rows. Both tensors are NaN in a row on which it abstains.

    Attributes:
        task: The classes and the task type.
        scores: [n, outputs] logits or least-squares scores.
        probabilities: [n, classes] probabilities.
    """

    task: Task
    scores: Tensor
    probabilities: Tensor

    @classmethod
    def from_scores(cls, learner: Learner, scores: Tensor) -> Predictions:
        """Build the predictions of a fitted `learner` from its [n, outputs] `scores`."""
        return cls(learner.task, scores, learner.task.to_probabilities(scores, learner.linear_link))

    @property
    def is_labeled(self) -> Tensor:
        """[n] False for an abstention."""
        return ~self.scores.isnan().any(1)

    @property
    def class_indices(self) -> Tensor:
        """[n] predicted class indices, or [n, k] label indicators; −1 for an abstention.

        A seeded uniform draw breaks each tie. It depends only on the row's index, so models that
        tie on the same row predict the same class.
        """
        task_type = self.task.type
        indices = task_type.predict_indices(self.scores)
        if (is_tied := self.tied_rows).any():
            weights = task_type.to_hard_targets(self.scores[is_tied]).float()
            shape = (len(indices), 1 if task_type.uses_softmax else self.task.outputs)
            draws = torch.rand(shape, generator=torch.Generator().manual_seed(_TIE_SEED))
            draws = draws.to(weights.device)[is_tied]
            if task_type.uses_softmax:
                cumulative = weights.cumsum(1)
                indices[is_tied] = (cumulative <= draws * cumulative[:, -1:]).sum(1)
            else:
                indices[is_tied] = (draws < weights).long().view_as(indices[is_tied])
        indices[~self.is_labeled] = -1
        return indices

    @property
    def tied_rows(self) -> Tensor:
        """[n] True where several classes have the top score, or a label has a score of 0."""
        return self.task.type.find_tied_rows(self.scores)

    def select(self, rows: Tensor) -> Predictions:
        """Return the predictions of `rows`, a boolean mask or integer indices."""
        return Predictions(self.task, self.scores[rows], self.probabilities[rows])

    def to(self, device: torch.device) -> Predictions:
        """Return these predictions with both tensors on `device`."""
        return Predictions(self.task, self.scores.to(device), self.probabilities.to(device))

    def to_targets(self, pseudolabels: str) -> Targets:
        """Convert the predictions to training targets.

        Args:
            pseudolabels: `hard` for the predicted class, with tied classes weighted equally;
                `soft` for the probabilities; `logits` for the probabilities and the scores.

        Returns:
            [n, outputs] targets.
        """
        if pseudolabels == "hard":
            hard, is_tied = self.task.make_hard_targets(self.class_indices), self.tied_rows
            hard.values[is_tied] = self.task.type.to_hard_targets(self.scores[is_tied].double()).to(
                hard.values
            )
            return hard
        soft = self.task.make_soft_targets(self.probabilities)
        return soft if pseudolabels == "soft" else replace(soft, logits=self.scores)
