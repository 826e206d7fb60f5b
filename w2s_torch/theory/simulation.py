"""Monte Carlo simulation of the weak-to-strong procedure on sketched problems."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
lazy import torch

from w2s_torch.theory.checks import validate_integer
from w2s_torch.theory.ensembles import Ensemble
from w2s_torch.theory.measures import ArmMetrics, compute_arm_metrics
from w2s_torch.theory.procedure import ARMS, Outcome, Procedure
from w2s_torch.theory.sketch import Sketch
from w2s_torch.theory.spectrum import Array, Weights
from w2s_torch.utils import memory
from w2s_torch.utils.progress import track_progress

_MAX_BATCH_BYTES = 2**24


@dataclass(frozen=True)
class Simulation(Outcome):
    """Per-trial metrics of a procedure.

    `.student` is an array [trials] of accuracies, and `.arm("student")` has all metrics. The
    student of trial i is fitted on the pseudolabels of the teacher of trial i; `ceiling` and
    `strong_clean` use independent rows.

    Attributes:
        trials: Number of trials.
        seed: Random seed.
        n_test: Rows sampled per trial for the metrics that have no closed form.
    """

    trials: int
    seed: int
    n_test: int
    _arms: dict[str, ArmMetrics] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def arm(self, name: str) -> ArmMetrics:
        """Return the metrics of one arm, each [trials], simulating it on first access.

        Args:
            name: `weak`, `student`, `ceiling` or `strong_clean`.

        Raises:
            InputError: If `name` is not an arm, or its fit is too large to simulate.
        """
        if name not in self._arms:
            _run_simulations([self], [name])
        return self._arms[name]


def simulate(
    ensemble: Ensemble,
    n: int,
    m: int | None = None,
    *,
    u: float | None = None,
    trials: int = 100,
    solver: Any = "mni",
    weak_solver: Any = None,
    pseudolabels: str = "hard",
    seed: int = 0,
    n_test: int = 2000,
) -> Simulation:
    """Fit a teacher and its student `trials` times and compute their test metrics.

    Args:
        ensemble: A `SubsetEnsemble` or a `Spectrum`.
        n: Number of clean rows.
        m: Number of pseudolabels.
        u: Alternative to `m`, which sets m = ⌊n^u⌋.
        trials: Number of independent trials.
        solver: `MinNorm()`, `Averaging()`, `Ridge(alpha)`, "mni" or "averaging".
        weak_solver: The teacher's solver. Defaults to `solver`.
        pseudolabels: "hard" or "logits".
        seed: Random seed.
        n_test: Rows sampled per trial for exact match and multiclass accuracy, which have no closed
            form.

    Returns:
        The metrics of each trial.

    Raises:
        InputError: If an argument is invalid, or a fit is too large to simulate.

    Examples:
        >>> from w2s_torch.theory import BiLevel, SubsetEnsemble
        >>> ensemble = SubsetEnsemble(BiLevel(3, 1.8, 0.2), BiLevel(2, 1.45, 0.15))
        >>> simulate(ensemble, n=100, u=1.4, trials=5).student.shape
        (5,)
    """
    procedure = Procedure.from_arguments(ensemble, n, m, u, solver, weak_solver, pseudolabels)
    return simulate_grid([procedure], trials=trials, seed=seed, n_test=n_test)[0]


def simulate_grid(
    cells: Sequence[Procedure],
    *,
    trials: int = 100,
    seed: int = 0,
    n_test: int = 2000,
    arms: Sequence[str] = ("weak", "student"),
) -> list[Simulation]:
    """Simulate several procedures, each with the same result as from `simulate`.

    Fits shared by several cells are computed once, and sketches of equal shape are solved in
    batches.

    Args:
        cells: Procedures to simulate.
        trials: Number of trials per cell.
        seed: Random seed.
        n_test: Rows sampled per trial for the metrics that have no closed form.
        arms: Arms to compute now. Others are computed on first access.

    Returns:
        One simulation per cell.

    Raises:
        InputError: If an argument is invalid, or a fit is too large to simulate.
    """
    settings = (
        validate_integer("trials", trials),
        validate_integer("seed", seed, 0),
        validate_integer("n_test", n_test),
    )
    simulations = [Simulation(cell, *settings) for cell in cells]
    _run_simulations(simulations, arms)
    return simulations


def plan_sketch(procedure: Procedure, arm: str) -> Sketch:
    """Plan the reduced problem for one arm, without allocating it.

    Args:
        procedure: Procedure to simulate.
        arm: `weak`, `student`, `ceiling` or `strong_clean`.

    Returns:
        The layout of the reduced problem.
    """
    k = procedure.spectrum.k
    explicit = []
    for level in procedure.spectrum.levels:
        label_width = k if level.signal else 0
        teacher_width = k if level.weak and arm == "student" else 0
        explicit.append(min(level.count, label_width + teacher_width))
    return Sketch.from_stage(procedure.get_stage(arm), k, tuple(explicit), merge=arm != "weak")


class _FitSpec(NamedTuple):
    """Hashable specification of one arm's fit, used to deduplicate fits across cells."""

    arm: str
    sketch: Sketch
    spectrum: Any
    teacher: _FitSpec | None


def _make_fit_spec(procedure: Procedure, arm: str) -> _FitSpec:
    teacher = _make_fit_spec(procedure, "weak") if arm == "student" else None
    return _FitSpec(arm, plan_sketch(procedure, arm), procedure.spectrum, teacher)


def _run_simulations(simulations: Sequence[Simulation], arms: Sequence[str]) -> None:
    """Compute and cache `arms` for simulations with equal `trials`, `seed` and `n_test`."""
    if not simulations:
        return
    trials, seed, n_test = simulations[0].trials, simulations[0].seed, simulations[0].n_test
    requested = [
        (simulation, _make_fit_spec(simulation.procedure, arm))
        for simulation in simulations
        for arm in arms
    ]
    teachers = dict.fromkeys(fit.teacher or fit for _, fit in requested if fit.arm in ARMS[:2])
    others = dict.fromkeys(fit for _, fit in requested if fit.arm != "weak")
    for fit in (*teachers, *others):
        fit.sketch.check_feasible()
    stored_count = sum(
        (sum(f.sketch.explicit) + 8 * f.sketch.k) * f.sketch.k for f in (*teachers, *others)
    )
    memory.require_memory(
        24 * trials * stored_count, f"The weights of {trials:,} trials", "Lower trials."
    )

    teacher_weights = {
        fit: fit.spectrum.build_pseudolabel_weights(v)
        for fit, v in _solve_fits(list(teachers), {}, trials, seed)
    }
    metrics = {}
    for fit, weights in (
        *teacher_weights.items(),
        *_solve_fits(list(others), teacher_weights, trials, seed),
    ):
        metrics[fit] = compute_arm_metrics(
            weights,
            fit.spectrum.build_label_directions(),
            teacher_weights[fit.teacher] if fit.teacher else None,
            is_multiclass=fit.spectrum.labels == "multiclass",
            n_test=n_test,
            seed=_make_seed_sequence(fit, seed).spawn(1)[0],
        )
    for simulation, fit in requested:
        simulation._arms[fit.arm] = metrics[fit]


def _make_seed_sequence(fit: _FitSpec, seed: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(ARMS.index(fit.arm), fit.sketch.stage.row_count))


def _solve_fits(
    fits: list[_FitSpec], teacher_weights: dict[_FitSpec, Weights], trials: int, seed: int
) -> Iterator[tuple[_FitSpec, Weights]]:
    """Yield each fit with its weights for all trials. A batch may contain several fits."""
    groups: dict[Any, list[Any]] = defaultdict(list)
    for fit in fits:
        batch_size = max(_MAX_BATCH_BYTES // fit.sketch.bytes_per_trial, 1)
        slices = [
            slice(start, min(start + batch_size, trials)) for start in range(0, trials, batch_size)
        ]
        groups[fit.sketch.shape, fit.sketch.stage.solver_spec] += [
            (fit, trial_slice) for trial_slice in slices
        ]
    batches = [batch for group in groups.values() for batch in _pack_batches(group)]

    rngs = {fit: np.random.default_rng(_make_seed_sequence(fit, seed)) for fit in fits}
    parts = defaultdict(list)
    for batch in track_progress(batches, "Simulating"):
        problems = []
        for fit, trial_slice in batch:
            source = np.concatenate(
                teacher_weights[fit.teacher]
                if fit.teacher
                else fit.spectrum.build_label_directions(),
                1,
            )
            source = np.broadcast_to(source, (trials, *source.shape[1:]))[trial_slice]
            problems.append(fit.sketch.draw_problem(rngs[fit], source))
        solutions = _solve_stack(batch[0][0].sketch.stage.solver_spec.build_solver(), problems)
        for (fit, _), solution in zip(batch, solutions, strict=True):
            parts[fit].append(fit.sketch.recover_weights(solution))
    for fit in fits:
        yield fit, [np.concatenate(level) for level in zip(*parts.pop(fit), strict=True)]


def _pack_batches(chunks: list[tuple[_FitSpec, slice]]) -> Iterator[list[tuple[_FitSpec, slice]]]:
    """Group consecutive chunks into batches of at most `_MAX_BATCH_BYTES`, where possible."""
    batch: list[tuple[_FitSpec, slice]] = []
    batch_bytes = 0
    for fit, trial_slice in chunks:
        chunk_bytes = fit.sketch.bytes_per_trial * (trial_slice.stop - trial_slice.start)
        if batch and batch_bytes + chunk_bytes > _MAX_BATCH_BYTES:
            yield batch
            batch, batch_bytes = [], 0
        batch.append((fit, trial_slice))
        batch_bytes += chunk_bytes
    yield batch


def _solve_stack(solver: Any, problems: list[tuple[Array, Array]]) -> list[Array]:
    x, y = (torch.from_numpy(np.concatenate(part)) for part in zip(*problems, strict=True))
    ends = np.cumsum([len(features) for features, _ in problems])
    return np.split(solver.solve_stack(x, y).numpy(), ends[:-1])
