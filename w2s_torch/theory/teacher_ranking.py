"""A ranking of candidate teachers for one student, without true labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from w2s_torch.data.rows import as_array
from w2s_torch.data.task import Task, parse_targets
from w2s_torch.theory.components import PrincipalComponents
from w2s_torch.utils import memory
from w2s_torch.utils.errors import InputError, check_type

_MIN_TEACHER_COUNT = 3
_PENALTIES = np.logspace(-3, 2, 11).tolist()  # in units of the total variance


def rank_teachers(
    pool: Any, pseudolabels: Mapping[Any, Any], *, kernel: bool = False
) -> pd.DataFrame:
    """Rank teachers by how accurate a ridge student of each is expected to be.

    Let Zₜ be the leave-one-out pool scores of the student of teacher t, at the penalty with the
    lowest leave-one-out error. The score of t is the agreement between the predictions of Zₜ and
    those of Σₛ≠ₜ (Zₛ − mean Zₛ). Centering removes the vote of a teacher that predicts a constant.
    The ranking assumes that the teachers do not all make the same errors.

    Args:
        pool: The student's [N, d] pool features, or its [N, N] kernel matrix.
        pseudolabels: For each of at least three teachers, by name: [N] labels, or [N, k]
            probabilities or label indicators. All teachers must have the same form.
        kernel: Whether `pool` is a kernel matrix.

    Returns:
        The columns `teacher` and `score`, best first. A score is in [0, 1]; it is comparable only
        within one call, and is not an estimate of the accuracy.

    Raises:
        InputError: There are fewer than three teachers, or their rows or classes do not match.

    Examples:
        >>> x = torch.randn(500, 8, generator=torch.Generator().manual_seed(0))
        >>> errors = {"a": 2 * x[:, 1], "b": x[:, 2] / 5, "c": x[:, 3], "d": x[:, 4]}
        >>> labels = {name: x[:, 0] + error > 0 for name, error in errors.items()}
        >>> rank_teachers(x, labels)["teacher"].iloc[[0, -1]].tolist()
        ['b', 'a']
    """
    check_type("pseudolabels", pseudolabels, Mapping, "a mapping from teacher names to labels")
    if len(pseudolabels) < _MIN_TEACHER_COUNT:
        raise InputError(
            f"pseudolabels has {len(pseudolabels)} teachers. Each is scored against the others, "
            f"so pass at least {_MIN_TEACHER_COUNT}."
        )
    components = PrincipalComponents.from_pool(pool, kernel)
    task, targets = _parse_teachers(pseudolabels, len(components.coordinates))
    scores = _compute_leave_one_out_scores(components, targets)
    centered = scores - scores.mean(1, keepdim=True)
    agreements = [
        float((task.predict_indices(own) == task.predict_indices(others)).double().mean())
        for own, others in zip(scores, centered.sum(0) - centered, strict=True)
    ]
    table = pd.DataFrame({"teacher": list(pseudolabels), "score": agreements})
    return table.sort_values("score", ascending=False, kind="stable", ignore_index=True)


def _parse_teachers(pseudolabels: Mapping[Any, Any], row_count: int) -> tuple[Task, Tensor]:
    """Return the common task, and the [teachers, N, k] regression targets."""
    names = [f"pseudolabels[{name!r}]" for name in pseudolabels]
    arrays = list(map(as_array, names, pseudolabels.values(), strict=True))
    shape = (row_count, *arrays[0].shape[1:])
    is_numeric = [array.dtype.kind in "biuf" for array in arrays]
    for name, array, has_numbers in zip(names, arrays, is_numeric, strict=True):
        if array.shape != shape:
            raise InputError(f"{name} has shape {list(array.shape)}; expected {list(shape)}.")
        if has_numbers != is_numeric[0]:
            raise InputError(f"{name} and {names[0]} must both hold numbers or both strings.")
    task, targets = parse_targets(np.concatenate(arrays))
    memory.require_memory(
        56 * len(arrays) * row_count * targets.outputs,
        f"The scores of {len(arrays):,} teachers on {row_count:,} rows",
        "Pass fewer teachers or pool rows.",
    )
    return task, targets.regression_targets.double().reshape(len(arrays), row_count, -1)


def _compute_leave_one_out_scores(components: PrincipalComponents, targets: Tensor) -> Tensor:
    """Return [teachers, N, k] ridge scores, selecting the penalty separately for each teacher."""
    eigenvalues, y = components.eigenvalues, targets.transpose(0, 1)
    vectors = components.coordinates / eigenvalues.sqrt()
    centered = (y - y.mean(0)).flatten(1)
    projections, squares = vectors.T @ centered, vectors.square()
    best = torch.full_like(y, torch.inf)
    for penalty in _PENALTIES:
        shrinkage = eigenvalues / (eigenvalues + penalty * components.total_variance)
        leverages = squares @ shrinkage + 1 / len(y)
        residuals = centered - vectors @ (shrinkage[:, None] * projections)
        residuals = (residuals / (1 - leverages[:, None])).view(y.shape)
        is_better = residuals.square().sum((0, 2)) < best.square().sum((0, 2))
        best[:, is_better] = residuals[:, is_better]
    return (y - best).transpose(0, 1)
