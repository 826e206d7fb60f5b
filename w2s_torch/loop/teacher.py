"""The teacher: a fitted weak learner, or the outputs that the data holds."""

from dataclasses import dataclass

import torch

from w2s_torch.data.module import Split
from w2s_torch.evaluation.predictions import Predictions
from w2s_torch.learners import Learner
from w2s_torch.loop.label_model import LabelModel
from w2s_torch.loop.runner import FitRunner


@dataclass(frozen=True)
class Teacher:
    """The source of pseudolabels for any split.

    Attributes:
        runner: Runs the learner's scoring passes.
        learner: The fitted learner; None if the splits hold `teacher_probabilities`.
        label_model: Combines the splits' `source_outputs`. With None the teacher of several
            sources is their majority vote.
    """

    runner: FitRunner
    learner: Learner | None
    label_model: LabelModel | None = None

    def predict(self, split: Split) -> Predictions:
        """Return the teacher's predictions for every row of `split`, on `runner.data_device`."""
        if self.learner is not None:
            assert split.weak is not None
            scores = self.runner.compute_scores(self.learner, split.weak)
            return Predictions.from_scores(self.learner, scores)
        task, probabilities = self.runner.task, split.teacher_probabilities
        assert probabilities is not None
        if self.label_model is not None:
            assert split.source_outputs is not None
            posterior = self.label_model.compute_logits(split.source_outputs).softmax(1)
            probabilities = torch.where(probabilities.isnan(), torch.nan, posterior)
        probabilities = probabilities.to(self.runner.data_device)
        return Predictions(task, task.to_logits(probabilities), probabilities)
