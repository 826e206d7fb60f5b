"""`experiment=real_theory`: a ridge student's accuracy on real features, measured and predicted."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from w2s_torch import Learner, LinearProbe, NTKHead, W2SData
from w2s_torch.data.rows import Rows
from w2s_torch.data.targets import Targets
from w2s_torch.loop import fit_teacher, generate_pseudolabels
from w2s_torch.loop.runner import FitRunner
from w2s_torch.solvers import FeatureDesign, KernelDesign, Ridge
from w2s_torch.solvers.base import validate_penalty
from w2s_torch.solvers.normal_equations import NormalEquations
from w2s_torch.theory import forecast_accuracy
from w2s_torch.theory.components import read_matrix
from w2s_torch.utils.devices import HOST
from w2s_torch.utils.errors import InputError, check_count
from w2s_torch.utils.progress import track_progress

_MIN_DEFAULT_SIZE = 20
_DEFAULT_SIZE_COUNT = 9
_COLUMNS = ("m", "penalty", "alpha", "measured", "standard_error", "predicted")


def check_grid(sizes: Sequence[int] | None, penalties: Sequence[float], trials: int) -> None:
    """Validate the arguments of `compare_ridge_forecast` that do not depend on the data.

    Raises:
        InputError: A size or `trials` is below 2, or a penalty is negative or not a number.
    """
    check_count("study.trials", trials, minimum=2)
    if not penalties or (sizes is not None and not sizes):
        raise InputError("study.sizes and study.penalties must each have at least one value.")
    for penalty in penalties:
        validate_penalty("study.penalties", penalty, True)
    for size in sizes or ():
        check_count("study.sizes", size, minimum=2)


def compare_ridge_forecast(
    data: W2SData,
    weak: Learner | None,
    strong: Learner,
    *,
    sizes: Sequence[int] | None,
    penalties: Sequence[float],
    trials: int,
    pseudolabels: str = "hard",
    seed: int = 0,
    runner: FitRunner | None = None,
) -> pd.DataFrame:
    """Fit ridge students on random subsets of the pool, and predict their test accuracy.

    Args:
        data: The rows.
        weak: The teacher's learner, or None if `data` has a teacher's outputs.
        strong: A ridge `LinearProbe` or `NTKHead`. `penalties` replaces its solver's penalty.
        sizes: The subset sizes m. None selects nine, from 20 to a third of the pool.
        penalties: In units of the features' total variance. 0 is minimum-norm interpolation.
        trials: The number of subsets of each size.
        pseudolabels: `hard`, `soft` or `logits`.
        seed: The subsets have the seeds seed·trials, ..., (seed + 1)·trials − 1.
        runner: The execution settings of the teacher's fit and scoring.

    Returns:
        A row for each (m, penalty): the absolute penalty `alpha`, the mean `measured` accuracy and
        its `standard_error`, the `predicted` accuracy, and `error` = predicted − measured.

    Raises:
        InputError: An argument is invalid, a size exceeds the pool, or no test row has a label.
    """
    check_grid(sizes, penalties, trials)
    check_student(strong)
    has_label = data.ground_truth.test >= 0
    has_label = has_label.all(1) if has_label.ndim > 1 else has_label
    if not has_label.any():
        raise InputError("experiment=real_theory needs real data with labeled test rows.")
    inputs = generate_pseudolabels(
        data, fit_teacher(data, weak, runner=runner), pseudolabels, runner=runner
    )
    pool_rows = inputs.pool.strong
    targets = inputs.teacher_predictions.to(HOST).to_targets(pseudolabels)
    test_rows, test_labels = data.test.strong.select(has_label), data.ground_truth.test[has_label]
    sizes = _select_sizes(sizes, len(pool_rows))
    kernel = isinstance(strong, NTKHead)
    if isinstance(strong, NTKHead):
        runner = runner or FitRunner(data.task, {})
        pool, test = _compute_kernels(strong, pool_rows, targets, test_rows, runner)
    else:
        pool, test = read_matrix("pool", pool_rows), read_matrix("test", test_rows)
    penalties = sorted(set(map(float, penalties)))
    table = forecast_accuracy(
        pool, targets, test, test_labels, sizes=sizes, penalties=penalties, kernel=kernel
    )
    alphas, accuracies = table["alpha"].tolist()[: len(penalties)], []
    for m in track_progress(sizes, "Pool sizes"):
        for subset_seed in range(seed * trials, (seed + 1) * trials):
            generator = torch.Generator().manual_seed(subset_seed)
            indices = torch.randperm(len(pool), generator=generator)[:m]
            for scores in _iter_ridge_scores(pool, targets, test, indices, alphas, kernel):
                is_correct = data.task.predict_indices(scores) == test_labels
                accuracies.append(float(is_correct.double().mean()))
    measured = np.reshape(accuracies, (len(sizes), trials, len(penalties)))
    table["measured"] = measured.mean(1).ravel()
    table["standard_error"] = measured.std(1, ddof=1).ravel() / np.sqrt(trials)
    return table[list(_COLUMNS)].assign(error=table["predicted"] - table["measured"])


def check_student(strong: Learner) -> None:
    """Check that `strong` is a student that `forecast_accuracy` models.

    Raises:
        InputError: It is not a ridge `LinearProbe` or `NTKHead` with a bias, or it is an `NTKHead`
            whose scores are not those of one exact kernel.
    """
    if isinstance(strong, NTKHead):
        is_supported = not (strong.kind == "full" or strong.offset or strong.projection)
        has_bias = strong.requested_bias is not False
    else:
        is_supported, has_bias = isinstance(strong, LinearProbe), strong.has_bias
    if not (is_supported and has_bias and type(strong.solver) is Ridge):
        raise InputError(
            "experiment=real_theory models ridge with a bias. Use strong=ridge or strong=ntk, and "
            "set no method, solver, bias=false, offset, projection or kernel=full."
        )


def _compute_kernels(
    strong: NTKHead, pool: Rows, targets: Targets, test: Rows, runner: FitRunner
) -> tuple[Tensor, Tensor]:
    """Return the [N, N] and [T, N] kernels, on the scale that the head's penalty refers to."""
    head = runner.fit("student", strong, pool, targets)  # builds and standardizes the network
    assert isinstance(head, NTKHead)
    if not head.has_bias:
        raise InputError("experiment=real_theory models ridge with a bias. Set strong.bias=true.")
    kind, output_count = head.report["kernel"], head.report["outputs"]
    return (
        head.kernel(pool, kind=kind).cpu().double() / output_count,
        head.kernel(test, pool, kind=kind).cpu().double() / output_count,
    )


def _iter_ridge_scores(
    pool: Tensor,
    targets: Targets,
    test: Tensor,
    indices: Tensor,
    alphas: Sequence[float],
    kernel: bool,
) -> Iterator[Tensor]:
    """Fit ridge on the pool rows `indices`, and yield the [T, k] test scores for each alpha."""
    y = targets.regression_targets[indices].double()
    design: KernelDesign | FeatureDesign
    if kernel:
        design, test = KernelDesign(pool[indices[:, None], indices]), test[:, indices]
    else:
        mean = pool[indices].mean(0)
        design, test = FeatureDesign(Rows(pool[indices] - mean)), test - mean
    equations = NormalEquations.from_design(design, y, y.new_ones(len(y)), bias=True)
    for alpha in alphas:
        solution = equations.solve_with_spectrum(equations.right_hand_side, alpha)
        weights = equations.recover_weights(solution)
        yield test @ weights + equations.compute_bias(weights, y)


def _select_sizes(sizes: Sequence[int] | None, pool_size: int) -> list[int]:
    if sizes is None:
        largest = max(pool_size // 3, _MIN_DEFAULT_SIZE)
        grid = np.geomspace(_MIN_DEFAULT_SIZE, largest, _DEFAULT_SIZE_COUNT)
        sizes = grid.round().astype(int).tolist()
    for size in sizes:
        if size > pool_size:
            raise InputError(
                f"study.sizes has {size}, but the pool has {pool_size:,} rows. Increase data.m."
            )
    return sorted(set(sizes))
