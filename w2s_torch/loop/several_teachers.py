"""Several fitted teachers, whose probabilities become the label sources of the data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from w2s_torch.data.module import Split, W2SData
from w2s_torch.data.rows import Rows
from w2s_torch.data.teacher_outputs import compute_majority_vote
from w2s_torch.loop import arguments
from w2s_torch.loop.methods.auto.refits import predict_with_refits
from w2s_torch.loop.runner import FitRunner
from w2s_torch.loop.stages import FittedArm, build_runner
from w2s_torch.loop.teacher import Teacher
from w2s_torch.solvers.cross_validation import make_stratified_folds

_FOLD_COUNT = 5


@dataclass(frozen=True)
class FittedTeachers:
    """The return value of `fit_teachers`.

    Attributes:
        data: A copy of the data that holds the teachers' probabilities in place of the weak view.
        arms: Each teacher, fitted on all the clean rows, by name.
    """

    data: W2SData
    arms: Mapping[str, FittedArm]


def fit_teachers(
    data: W2SData,
    weak: arguments.TeacherCollection,
    *,
    runner: FitRunner | None = None,
    **trainer: Any,
) -> FittedTeachers:
    """Fit a copy of each learner on the clean rows, and store its outputs as a label source.

    The outputs on the clean rows come from five cross-validation refits, so that the label model
    does not favor a teacher that overfits.

    Args:
        data: The splits, with one class per row.
        weak: A list of learners, named `weak_0`, `weak_1` and so on, or a dict of them by name.
            If the weak view is a dict, a teacher with the name of an entry takes only that entry.
        runner: The execution settings, in place of `trainer`.
        **trainer: Settings of Lightning's `Trainer`.

    Returns:
        The fitted teachers, and the data to pass to the later stages with `teacher=None`.

    Raises:
        InputError: An argument is invalid, or `data` is multilabel, is synthetic or already holds
            a teacher's outputs.

    Examples:
        >>> from w2s_torch import LinearProbe, solvers
        >>> x = [[i % 2 + i / 200] for i in range(100)]
        >>> data = W2SData.from_arrays(weak=x, strong=x, label=["no", "yes"] * 50, n=30)
        >>> weak = [LinearProbe(solvers.Ridge()), LinearProbe(solvers.Logistic())]
        >>> fit_teachers(data, weak).data.source_names
        ('weak_0', 'weak_1')
    """
    arguments.check_data(data)
    learners = arguments.resolve_teachers(data, weak)
    runner = build_runner(data.task, runner, trainer, learners.values())
    splits = {"clean": data.clean, "pool": data.pool, "test": data.test}
    splits |= {"validation": data.validation} if data.validation else {}
    outputs: dict[str, list[Tensor]] = {split_name: [] for split_name in splits}
    targets, arms = data.task.make_hard_targets(data.clean_labels), {}
    folds = make_stratified_folds(targets, _FOLD_COUNT)
    for name, learner in learners.items():
        runner, rows = build_runner(data.task, runner, {}), _select_view(data.clean, name)
        fitted = runner.fit(name, learner, rows, targets)
        [refits] = predict_with_refits("weak_refits", runner, fitted, rows, targets, folds, rows)
        for split_name, split in splits.items():
            probabilities = torch.empty(len(split), len(data.task.classes))
            if split_name == "clean":
                for mask, predictions in zip(folds, refits, strict=True):
                    probabilities[mask] = predictions.probabilities[mask].float().cpu()
            elif len(split):
                view = replace(split, weak=_select_view(split, name))
                probabilities = Teacher(runner, fitted).predict(view).probabilities.float().cpu()
            outputs[split_name].append(probabilities)
        arms[name] = FittedArm(name, fitted, dict(runner.curves), dict(runner.timings))
    new_splits: dict[str, Any] = {
        split_name: _replace_weak_view(split, torch.stack(outputs[split_name], 1))
        for split_name, split in splits.items()
    }
    return FittedTeachers(replace(data, **new_splits, source_names=tuple(learners)), arms)


def _select_view(split: Split, name: str) -> Rows:
    rows = split.weak
    assert rows is not None
    source = getattr(rows, "source", None)
    return Rows(source[name], rows.index) if isinstance(source, dict) and name in source else rows


def _replace_weak_view(split: Split, outputs: Tensor) -> Split:
    mean = torch.from_numpy(compute_majority_vote(outputs.numpy(), outputs.shape[2]))
    return replace(split, weak=None, teacher_probabilities=mean, source_outputs=outputs)
