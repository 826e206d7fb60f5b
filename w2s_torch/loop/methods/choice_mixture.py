"""`Auto` for a choice task: a mixture of linear scorers of choices, stacked on the clean rows."""

from dataclasses import replace

import torch
from torch import Tensor

from w2s_torch.data.choices import Choices
from w2s_torch.data.targets import Targets
from w2s_torch.learners import Learner, LinearProbe
from w2s_torch.loop.method import MethodInput, MethodOutput
from w2s_torch.loop.methods.auto.refits import clone_with_chosen_penalty
from w2s_torch.loop.methods.auto.stacking import fit_stacking_weights, fit_temperature
from w2s_torch.loop.runner import FitRunner
from w2s_torch.loop.teacher import Teacher
from w2s_torch.solvers import FeatureDesign, Logistic, Ridge
from w2s_torch.solvers.base import AutoMixture
from w2s_torch.solvers.cross_validation import make_stratified_folds, select_scored_folds
from w2s_torch.solvers.normal_equations import NormalEquations
from w2s_torch.utils import blas
from w2s_torch.utils.errors import InputError

_FOLD_COUNT, _TUNING_FOLDS = 5, 3
_INVERSE_CURVATURES = (1, 4, 16, 64, 256)  # C·alpha
_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)  # times the total variance
_SELF_TRAINING_ROUNDS = 3
_DEFAULT_MIXTURE = {"ridge/0.1": 0.5, "ridge/0.01": 0.5}
_LABEL_USES = {
    "select": "to weight students fitted on pseudolabels",
    "train": "as training rows, in addition to the pseudolabels",
}

type Candidates = dict[str, Tensor]
"""[d, f] weights by name. Column 0 uses all clean rows, and column 1 + i those outside fold i."""


def fit_choice_student(inputs: MethodInput, use_clean: str) -> MethodOutput:
    """Fit the default student of a choice task.

    The candidates are ridge scorers at four penalties, each also refitted three times on its own
    hard labels. Non-negative weights mix them into one `LinearProbe`. The weights minimize the
    cross-entropy on the clean rows, each scored by candidates whose teacher was fitted without it.

    Args:
        inputs: The teacher, the clean rows and the pool.
        use_clean: As in `Auto`. With `train`, ridge scorers of the clean rows are candidates too.

    Returns:
        The student, its mixture weights and, if true labels were used, `student_none`.

    Raises:
        InputError: The strong view is not features, or the choices of every row are identical.
    """
    use_clean = use_clean if len(inputs.clean) >= _FOLD_COUNT else "none"
    labels = inputs.task.make_hard_targets(inputs.clean_labels)
    folds = [] if use_clean == "none" else make_stratified_folds(labels, _FOLD_COUNT)
    pseudolabels = _generate_fold_pseudolabels(inputs, labels, folds)
    with inputs.runner.measure_time("student"), blas.use_numpy_threads():
        pool = _RidgePath(inputs.pool.strong, inputs.runner)
        candidates = pool.fit_candidates(pseudolabels, _SELF_TRAINING_ROUNDS)
        default_weights = _mix_candidates(candidates, _DEFAULT_MIXTURE)[:, None]
        temperature = fit_temperature(
            pool.compute_scores(default_weights)[0], pseudolabels[0], pool.uniform_probabilities
        )
        mixture = {name: temperature * weight for name, weight in _DEFAULT_MIXTURE.items()}
        students = [_build_probe(inputs, candidates, mixture)]
        if folds:
            clean = _RidgePath(inputs.clean.strong, inputs.runner)
            if use_clean == "train":
                candidates |= _fit_clean_candidates(clean, labels, folds)
            mixture = _stack_candidates(candidates, clean, labels, folds)
            students.append(_build_probe(inputs, candidates, mixture))
    label_count = len(inputs.clean) if folds else 0
    student = students[-1]
    report = {"used": use_clean, "true_labels": label_count, "mixture": student.report["mixture"]}
    if not folds:
        note = "auto used no true label, so it is calibrated on the teacher's labels."
        return MethodOutput(student, report, notes=(note,))
    note = (
        f"auto used {label_count:,} true labels {_LABEL_USES[use_clean]}. "
        "student_none used none, as in the published protocol."
    )
    return MethodOutput(student, report, {"student_none": students[0]}, (note,))


def fit_choice_reference(name: str, runner: FitRunner, rows: Choices, labels: Tensor) -> Learner:
    """Fit a conditional-logit and a ridge probe on true labels, and return the more accurate.

    Args:
        name: The name of the fits in timings and curves.
        runner: Runs the fits.
        rows: The features of n questions.
        labels: [n] the indices of the correct choices.

    Returns:
        The probe with the higher cross-validated accuracy; the logistic one if they are equal.
    """
    targets = runner.task.make_hard_targets(labels)
    ridge = runner.fit(name, LinearProbe(Ridge()), rows, targets)
    if len(rows) < _FOLD_COUNT:
        return ridge
    grid = [factor / ridge.report["alpha"] for factor in _INVERSE_CURVATURES]
    solver = Logistic(grid, _TUNING_FOLDS, 1e-6, ridge.report.get("standardized", False))
    logistic = runner.fit(name, LinearProbe(solver), rows, targets)
    is_correct = []
    for mask in select_scored_folds(targets, _TUNING_FOLDS):  # the folds of the logistic probe
        clone = clone_with_chosen_penalty(ridge)
        refit = runner.fit(name, clone, rows.select(~mask), targets.select(~mask))
        is_correct.append(runner.compute_scores(refit, rows.select(mask)).argmax(1) == labels[mask])
    ridge_accuracy = torch.cat(is_correct).double().mean()
    return ridge if ridge_accuracy > logistic.report["held_out_accuracy"] + 1e-7 else logistic


class _RidgePath:
    """Ridge fits on one set of questions, which share an eigendecomposition."""

    def __init__(self, rows: object, runner: FitRunner) -> None:
        assert isinstance(rows, Choices)
        self.rows, self.layout, self.runner = rows, rows.layout, runner
        self.design = FeatureDesign(rows.flat, runner.data_device, runner.group)
        self.design = self.design.center_choices(self.layout).with_options(torch.float64)
        self.uniform_probabilities = self.layout.mask / self.layout.counts[:, None]

    def compute_scores(self, weights: Tensor) -> Tensor:
        """Return the [f, n, k] centered scores of [d, f] `weights`, with 0 for padding."""
        return self.layout.pad(self.design.forward(weights, weights.shape[1]), 0).permute(2, 0, 1)

    def fit_candidates(self, targets: list[Targets], round_count: int) -> Candidates:
        """Fit each of f `targets` at each penalty, and rescale the scores to unit variance."""
        if self.rows.is_constant():
            raise InputError(
                "The choices of every row have identical strong features, so there is nothing to "
                "fit. Check the encoder and its inputs."
            )
        design, layout = self.design.standardize(center=False).materialize(), self.layout
        y = torch.cat([t.flatten_choices(layout).regression_targets for t in targets], 1).double()
        equations = NormalEquations.from_design(design, y, y.new_ones(len(y)), bias=False)
        candidates = {}
        for penalty in _PENALTIES:
            right_hand_side = equations.right_hand_side
            for round_index in range(round_count + 1):
                weights = equations.recover_weights(
                    equations.solve_with_spectrum(
                        right_hand_side, penalty * equations.total_variance
                    )
                )
                scores = design.forward(weights, len(targets))
                if round_index in (0, round_count):
                    weights = weights / scores.square().mean(0).sqrt().clamp(min=1e-300)
                    name = f"{'self_trained' if round_index else 'ridge'}/{penalty:g}"
                    scale = 1 if design.scale is None else design.scale[:, None]
                    candidates[name] = weights / scale
                maxima = layout.expand(layout.pad(scores, -torch.inf).amax(1))
                hard_labels = layout.center((scores == maxima).double())
                right_hand_side = equations.build_right_hand_side(hard_labels)
        return candidates


def _generate_fold_pseudolabels(
    inputs: MethodInput, labels: Targets, folds: list[Tensor]
) -> list[Targets]:
    """Return the pool's targets from the teacher, and from its refit without each fold."""
    learner, rows = inputs.teacher.learner, inputs.clean.weak
    targets = [inputs.targets] * (1 + len(folds))
    if learner is not None and rows is not None:
        for index, mask in enumerate(folds, 1):
            clone = clone_with_chosen_penalty(learner)
            refit = inputs.runner.fit(
                "weak_refits", clone, rows.select(~mask), labels.select(~mask)
            )
            predictions = Teacher(inputs.runner, refit).predict(inputs.pool)
            targets[index] = predictions.to_targets(inputs.pseudolabels)
    return [replace(each, values=each.values.double()) for each in targets]


def _fit_clean_candidates(clean: _RidgePath, labels: Targets, folds: list[Tensor]) -> Candidates:
    fits = [
        _RidgePath(clean.rows.select(mask), clean.runner).fit_candidates([labels.select(mask)], 0)
        for mask in (torch.ones_like(folds[0]), *(~fold for fold in folds))
    ]
    return {f"clean_{name}": torch.cat([fit[name] for fit in fits], 1) for name in fits[0]}


def _stack_candidates(
    candidates: Candidates, clean: _RidgePath, labels: Targets, folds: list[Tensor]
) -> dict[str, float]:
    columns, rows = torch.stack(folds).int().argmax(0) + 1, torch.arange(len(labels))
    scores = torch.stack([clean.compute_scores(w)[columns, rows] for w in candidates.values()])
    default_weights = torch.tensor([_DEFAULT_MIXTURE.get(name, 0.0) for name in candidates])
    weights = fit_stacking_weights(scores, labels, clean.uniform_probabilities, default_weights)
    weights = weights if weights.any() else 0.05 * default_weights
    return dict(zip(candidates, weights.tolist(), strict=True))


def _mix_candidates(candidates: Candidates, mixture: dict[str, float]) -> Tensor:
    return torch.stack([w * candidates[name][:, 0] for name, w in mixture.items()]).sum(0)


def _build_probe(inputs: MethodInput, candidates: Candidates, mixture: dict[str, float]) -> Learner:
    weight = _mix_candidates(candidates, mixture).cpu()
    dtype = torch.promote_types(inputs.pool.strong.dtype, torch.float32)
    fitted = {
        "weight": weight[None],
        "bias": weight.new_zeros(1),
        "precision": torch.zeros(0, dtype=dtype),
    }
    report = {"mixture": {name: w / sum(mixture.values()) for name, w in mixture.items() if w}}
    state = {"task": inputs.task.describe(), "linear_link": None, "view": None}
    probe = LinearProbe(AutoMixture())
    probe.set_extra_state({**state, "report": report, "fitted": fitted})
    return probe
