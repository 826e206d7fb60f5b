"""The interface of teachers and students: fitting, scoring and saving."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from w2s_torch.data.choice_task import parse_choice_targets
from w2s_torch.data.choices import Choices, get_flat_rows
from w2s_torch.data.rows import Batch, Rows, iter_slices
from w2s_torch.data.targets import Targets
from w2s_torch.data.task import Task, parse_targets
from w2s_torch.data.task_type import TaskType
from w2s_torch.learners import serialization
from w2s_torch.learners.descent import Descent
from w2s_torch.learners.feature_names import get_feature_names, select_features
from w2s_torch.learners.scorers import DesignScorer, Scorer
from w2s_torch.learners.trainer import check_trainer_settings, open_trainer, select_scoring_settings
from w2s_torch.learners.training import FitProblem, TrainingModule, check_batch
from w2s_torch.solvers import Design, FeatureDesign, GradientDescent, KernelDesign, Solution, Solver
from w2s_torch.solvers.features import check_finite
from w2s_torch.utils import devices
from w2s_torch.utils.distributed import SINGLE_PROCESS, ProcessGroup
from w2s_torch.utils.errors import InputError, check_flag, check_type
from w2s_torch.utils.files import to_jsonable
from w2s_torch.utils.progress import track_progress
from w2s_torch.utils.registry import Registered, describe_class
from w2s_torch.utils.serializable import InputRequirements, SerializableConfig

_LOG_INTERVAL = 32


class Learner(Registered, TrainingModule):
    """A head, which defines the features, with a solver, which fits their weights.

    A head implements `get_settings`, `_build_design`, `_extract_state` and `_compute_scores`. It
    computes on the accelerator if there is one, until `.to()` or a trainer moves it.

    Args:
        solver: Such as `Ridge()`, `Logistic()` or `GradientDescent()`.
        bias: Fit an unpenalized intercept.

    Attributes:
        fitted: Every tensor that scoring needs. Files and checkpoints store these.
        report: JSON-compatible details of the last fit.
        view: How raw inputs became this learner's rows, as plain data; saved with it. Its
            `feature_names`, if any, are the columns that are selected from a DataFrame.
        preprocess: Applied to the inputs of every scoring method; `load_student` sets it.
        is_storable: Whether `get_extra_state` holds the whole fit, so that a cache can store it.
        score_batch_size: The number of rows that are scored at once.

    Raises:
        InputError: An argument has the wrong type.
    """

    is_storable: bool = True
    score_batch_size: int = 4096

    def __init__(self, solver: Solver, bias: bool = True) -> None:
        super().__init__()
        if not isinstance(solver, Solver):
            raise InputError(f"{solver!r} is not a solver. Pass one such as Ridge() or Logistic().")
        check_flag("bias", bias)
        self.solver, self.has_bias = solver, bias
        self.fitted: dict[str, Tensor] = {}
        self.report: dict[str, Any] = {}
        self.view: dict[str, Any] | None = None
        self.preprocess: Callable[[Any], Any] | None = None
        self.linear_link: float | None = None
        self._task: Task | None = None
        self.to(devices.get_default_device())

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.get_settings().items())
        return f"{self.describe()['head']}({settings})"

    # Implemented by each head.

    @property
    def needs(self) -> InputRequirements:
        """The requirements that this learner places on a data source."""
        return InputRequirements(rotation_invariant=self.solver.rotation_invariant)

    def get_settings(self) -> dict[str, Any]:
        """Return the constructor's arguments. A user's own `module` is given as None."""
        return {"solver": self.solver, "bias": self.has_bias}

    def _build_design(
        self, rows: Rows, targets: Targets, group: ProcessGroup
    ) -> tuple[Design, Targets]:
        """Return the solver's design, on `self.device`, and the targets with any offset."""
        raise NotImplementedError

    def _extract_state(self, solution: Solution, design: Design) -> dict[str, Tensor]:
        """Return the new `fitted`, and add to `report`. It may be called several times in a fit."""
        raise NotImplementedError

    @abstractmethod
    def _compute_scores(self, batch: Batch) -> Tensor:
        """Return [b, outputs] scores from `fitted`, for a batch on any device."""

    # Fitting.

    def fit(
        self,
        x: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        classes: Any = None,
        multilabel: bool | None = None,
        logits: bool = False,
        **trainer: Any,
    ) -> Self:
        """Fit from the initial weights, in a new Lightning trainer.

        Args:
            x: [rows, ...] a tensor, an array, a memory map or a DataFrame; texts or images for
                a `Pretrained` model; or `Choices` of either, whose labels are choice indices.
            y: [rows] labels or probabilities of the second class; or [rows, k] probabilities.
            sample_weight: [rows] weights.
            classes: All the classes, if `y` lacks some; for columns, their names in the order
                of `y`. The learner's own columns are in sorted class order.
            multilabel: The columns of `y` are independent labels. By default they are if `y`
                holds only 0 and 1 and is not one-hot.
            logits: `y` holds real-valued scores.
            **trainer: Settings of Lightning's `Trainer`, and `ckpt_path` to resume from.
                Only `GradientDescent` resumes; with "last", any other solver solves again.
                `max_epochs` replaces the epochs of `GradientDescent`, for this fit only.

        Returns:
            This learner. It is fitted even if a limit or a callback stopped the trainer early.

        Raises:
            InputError: An argument is invalid, all rows of `x` are identical, or a trainer
                setting would have no effect.

        Examples:
            >>> from w2s_torch import LinearProbe
            >>> from w2s_torch.solvers import Ridge
            >>> LinearProbe(Ridge()).fit([[0.0], [1.0], [3.0]], [0, 0, 1]).predict([[4.0]])
            tensor([1])
        """
        task: Task
        if not isinstance(x, Choices):
            task, targets = parse_targets(y, sample_weight, classes, multilabel, logits)
        elif classes is None and multilabel is None:
            task, targets = parse_choice_targets(y, x.layout, sample_weight, logits)
        else:
            raise InputError("classes and multilabel do not apply to Choices. Omit them.")
        self.fit_targets(self._read_rows(x), targets, task, **trainer)
        self._set_feature_names(get_feature_names(x))
        return self

    def fit_targets(
        self,
        rows: Rows,
        targets: Targets,
        task: Task,
        *,
        group: ProcessGroup = SINGLE_PROCESS,
        log_prefix: str = "",
        **trainer: Any,
    ) -> Self:
        """Run `fit` on parsed arguments.

        Args:
            rows: The n inputs.
            targets: Their [n, k] targets.
            task: The classes.
            group: The processes that share the rows. Each of them must make this call.
            log_prefix: Precedes the name of each metric that a Lightning logger receives.
            **trainer: As in `fit`.

        Returns:
            This learner.

        Raises:
            InputError: As in `fit`.
        """
        check_type("rows", rows, Rows, "Rows (for an array, call fit)")
        check_type("targets", targets, Targets, "Targets (for labels, call fit)")
        check_type("task", task, Task, "a Task")
        check_trainer_settings(trainer, self.is_gradient_trained)
        given = {name: value for name, value in trainer.items() if value is not None}
        if not self.is_gradient_trained and given.pop("ckpt_path", "last") != "last":
            raise InputError(
                f"ckpt_path={trainer['ckpt_path']} cannot resume {type(self.solver).__name__}, "
                "which takes no gradient steps. Omit it, or call load_from_checkpoint."
            )
        settings = self._get_trainer_defaults(given, group) | given
        if group.rank and not self.is_gradient_trained:  # each process has a trainer of its own
            settings |= {"callbacks": [], "logger": False, "enable_checkpointing": False}
        try:
            with (
                torch.inference_mode(False),
                open_trainer(
                    group=group, use_ddp=self.is_gradient_trained, **settings
                ) as lightning,
            ):
                self._problem = FitProblem(rows, targets, task, group, log_prefix)
                self._is_in_own_trainer = True
                lightning.fit(self, ckpt_path=given.get("ckpt_path"), weights_only=True)
        finally:
            if self.descent is not None:  # a checkpoint may have stored unfinished weights
                self.fitted = {}
            self._end_fit()
            self.trainer = None
        return self.to(lightning.strategy.root_device)

    def clone(self) -> Self:
        """Return an unfitted copy."""
        return copy.deepcopy(self, self._get_clone_memo())

    def release_memory(self) -> None:
        """Free what scoring can rebuild from `fitted`, such as a network on the device."""

    def _get_clone_memo(self) -> dict[int, Any]:
        """Map the id of each attribute that `clone` does not copy to its replacement."""
        parts = (self.fitted, self.report, self.curve, self._resume_state)
        return {id(part): type(part)() for part in parts}

    def _get_trainer_defaults(
        self, given: Mapping[str, Any], group: ProcessGroup
    ) -> dict[str, Any]:
        if isinstance(self.solver, GradientDescent):
            return {"max_epochs": self.solver.epochs, "log_every_n_steps": _LOG_INTERVAL}
        return {"max_epochs": 1}

    def _set_feature_names(self, names: list[str] | None) -> None:
        view = {key: value for key, value in (self.view or {}).items() if key != "feature_names"}
        self.view = {**view, "feature_names": names} if names else view or None

    def _to_rows(self, x: Any, is_training: bool = True) -> Rows:
        return Rows(x)

    def _read_rows(self, x: Any, is_training: bool = True) -> Rows:
        if isinstance(x, Choices):
            return Choices.from_flat(self._to_rows(x.flat, is_training), x.layout)
        return self._to_rows(x, is_training)

    def _begin_fit(self, problem: FitProblem) -> FitProblem:
        rows, targets = self._read_rows(problem.rows), problem.targets
        _check_row_type(rows, problem.task)
        if (
            len(rows) != len(targets)
            or 0 in rows.shape
            or (len(rows.shape) < 2 and not self.needs.raw_inputs)
        ):
            raise InputError(
                f"x has shape {rows.shape} and y has {len(targets)} rows. "
                "Give x as [rows, features], with a row for each label."
            )
        if targets.weights is not None and not targets.weights.all():
            rows, targets = rows.select(targets.weights > 0), targets.select(targets.weights > 0)
        if len(rows) > 1 and rows.is_constant():
            raise InputError(
                f"The features are constant: all {len(rows):,} rows of x are identical, so there "
                "is nothing to fit. Check the feature columns, or the encoder and its inputs."
            )
        if isinstance(rows, Choices):  # a head sees a row for each choice, and one output
            # The draws of gradient descent, such as dropout, must not depend on the given order.
            order = rows.compute_canonical_order() if self.is_gradient_trained else None
            targets = targets.flatten_choices(rows.layout, order)
            rows = rows.flat if order is None else rows.flat.select(order)
        self._task, self.fitted, self.report = problem.task, {}, {}
        self._set_feature_names(None)
        return replace(problem, rows=rows, targets=targets)

    def _solve(self, problem: FitProblem) -> None:
        with self._use_full_precision():
            design, targets = self._build_design(problem.rows, problem.targets, problem.group)
            self._store_solution(self.solver.solve(design, targets, self.has_bias), design)

    def _store_solution(self, solution: Solution, design: Design) -> None:
        self.report, self.linear_link = dict(solution.report), solution.linear_link
        self.fitted = self._extract_state(solution, design)

    def _build_scorer(self, problem: FitProblem, solver: GradientDescent) -> tuple[Scorer, Targets]:
        design, targets = self._build_design(problem.rows, problem.targets, problem.group)
        dtype = torch.float64 if self._trains_in_float64 else None
        if targets.choices is not None and isinstance(design, FeatureDesign | KernelDesign):
            design = design.center_choices(targets.choices)
        has_bias = self.has_bias and targets.choices is None
        return DesignScorer(design, solver, targets, has_bias, dtype), targets

    def _store_descent(self, descent: Descent, is_final: bool) -> None:
        report = descent.build_report()
        if descent.solver != self.solver:
            report["max_epochs"] = descent.solver.epochs
        with torch.inference_mode(False), descent.use_evaluation_mode(), self._use_full_precision():
            link = descent.solver.loss.get_linear_link(descent.loader.targets)
            self.report, self.linear_link = report, link
            self._store_parameters(descent, is_final)

    def _store_parameters(self, descent: Descent, is_final: bool) -> None:
        """Set `fitted` from the parameters of the scorer that `_build_scorer` returned."""
        scorer = descent.scorer
        assert isinstance(scorer, DesignScorer)
        solution = scorer.build_solution(self.report, self.linear_link)
        self._store_solution(solution, scorer.original_design)

    # Scoring.

    @property
    def task(self) -> Task:
        """The classes of the last fit."""
        if self._task is None:
            raise InputError(f"This {type(self).__name__} is not fitted. Call fit first.")
        return self._task

    def compute_scores(
        self,
        x: Any,
        *,
        group: ProcessGroup = SINGLE_PROCESS,
        output_device: torch.device | None = None,
        **trainer: Any,
    ) -> Tensor:
        """Compute the score of each output.

        Args:
            x: n inputs, in any form that `fit` accepts.
            group: The processes that share the rows. Each of them must make this call.
            output_device: The device of the result. Default: that of `x`.
            **trainer: If given, the rows are scored by `Trainer.predict` with those of these
                settings that apply to it.

        Returns:
            [n, outputs] scores. For `Choices`, a column for each choice, with −∞ where a row has
            fewer.

        Raises:
            InputError: The learner is not fitted, or `x` is invalid.
        """
        x = select_features(x, (self.view or {}).get("feature_names"))
        self._check_fitted()
        if self.preprocess and (isinstance(x, Choices) or not isinstance(x, Rows)):
            x = self.preprocess(x)
        x = self._read_rows(x, is_training=False)
        _check_row_type(x, self.task)
        rows = get_flat_rows(x)
        self.task.require_memory(len(rows), bytes_each=16)
        device = devices.get_float64_device(output_device or rows.device)
        outputs: list[Tensor] = []

        def iter_batches() -> Iterator[_LazyBatch]:
            slices = list(iter_slices(group.get_shard(len(rows)), self._get_score_batch_size()))
            for row_slice in track_progress(slices or [slice(0, 0)], "Scoring"):
                yield _LazyBatch(rows, row_slice, device, outputs)

        if trainer:
            with open_trainer(group=group, **select_scoring_settings(trainer)) as lightning:
                self.to(lightning.strategy.root_device)
                # Lightning would copy each batch's predictions to the host to return them.
                lightning.predict(self, iter_batches(), return_predictions=False)
            self.to(lightning.strategy.root_device).trainer = None
        else:
            with self.descent.use_evaluation_mode() if self.descent else nullcontext():
                for batch in iter_batches():
                    self.predict_step(batch)
        scores = group.all_gather_rows(torch.cat(outputs), len(rows))
        return x.layout.pad(scores[:, 0], -torch.inf) if isinstance(x, Choices) else scores

    def _get_score_batch_size(self) -> int:
        return self.score_batch_size

    def forward(self, x: Any) -> Tensor:
        """Return scores, shaped as scikit-learn's `decision_function`: [n] for two classes."""
        scores = self.compute_scores(x)
        return scores[:, 0] if self.task.kind == "binary" else scores

    def probabilities(self, x: Any) -> Tensor:
        """Return [n, classes] probabilities of the inputs `x`, in the order of `task.classes`."""
        return self.task.to_probabilities(self.compute_scores(x), self.linear_link)

    def predict(self, x: Any) -> Tensor | np.ndarray:
        """Return the labels of `x`, in the fitted values: a tensor, or an array of strings."""
        scores = self.compute_scores(x)
        return self.task.decode_labels(self.task.predict_indices(scores))

    def predict_step(self, batch: Any, *_: Any) -> Tensor:
        """Return the scores of a batch x, or of the first item of (x, y)."""
        if not isinstance(batch, _LazyBatch):
            is_tuple = isinstance(batch, list | tuple) and not isinstance(batch[0], str)
            return self(batch[0] if is_tuple else batch)
        batch.outputs.append(self._score_batch(batch))
        return batch.outputs[-1]

    def _score_batch(self, batch: _LazyBatch) -> Tensor:
        dtype = torch.float64 if batch.rows.dtype == torch.float64 else torch.float32
        if batch.row_slice.start == batch.row_slice.stop:
            return torch.zeros(0, self.task.outputs, dtype=dtype, device=batch.output_device)
        with torch.inference_mode(False), torch.no_grad(), self._use_full_precision():
            x = apply_to_collection(batch.rows[batch.row_slice], Tensor, _to_normal_tensor)
            scores = self._compute_scores(x).to(batch.output_device)
        if not scores.isfinite().all():
            apply_to_collection(x, Tensor, check_finite, batch.row_slice.start)
            raise InputError("The scores overflowed. Check the scale of the inputs.")
        return scores.to(dtype)

    def validation_step(self, batch: Any, *_: Any) -> None:
        """Log `val_accuracy` of a batch (x, y), and under `GradientDescent` also `val_loss`."""
        if self.fitted or not self.trainer.sanity_checking:
            self._log_metrics("val", batch)

    def test_step(self, batch: Any, *_: Any) -> None:
        """Log `test_accuracy` of a batch (x, y), and under `GradientDescent` also `test_loss`."""
        self._log_metrics("test", batch)

    def _log_metrics(self, stage: str, batch: Any) -> None:
        task = self.task
        x, y, *_ = check_batch(batch)
        sorted_task, targets = parse_targets(y, classes=task.classes, multilabel=task.multilabel)
        scores = self.compute_scores(x).cpu()
        predicted = task.decode_labels(task.predict_indices(scores))
        expected = sorted_task.decode_labels(task.predict_indices(targets.regression_targets))
        metrics = {f"{stage}_accuracy": torch.as_tensor(predicted == expected).float().mean()}
        if isinstance(self.solver, GradientDescent) and sorted_task.classes == task.classes:
            losses = self.solver.loss(scores, targets.to(scores.device, scores.dtype))
            metrics[f"{stage}_loss"] = losses.mean()
        self.log_dict(metrics, batch_size=len(scores), sync_dist=True)

    def _check_fitted(self) -> None:
        if not self.fitted:
            raise InputError(f"This {self.describe()['head']} is not fitted. Call fit first.")

    # Serialization.

    def describe(self) -> dict[str, Any]:
        """Return the head and its settings as plain data, with the epochs of the last fit."""
        settings = self.get_settings()
        if "solver" in settings and "max_epochs" in self.report:
            settings["solver"] = replace(settings["solver"], epochs=self.report["max_epochs"])
        plain = {
            name: item.describe() if isinstance(item, SerializableConfig) else item
            for name, item in settings.items()
        }
        return {**describe_class(type(self), "head"), "settings": to_jsonable(plain)}

    def get_identity(self) -> list[Any]:
        """Return `describe()` and any tensors that a fit starts from."""
        return [self.describe()]

    def get_extra_state(self) -> dict[str, Any]:
        """Return the settings and the results of the last fit, as plain data and tensors."""
        task = self._task and self._task.describe()
        results = {
            "task": task,
            "linear_link": self.linear_link,
            "report": self.report,
            "view": self.view,
        }
        return {**self.describe(), **to_jsonable(results), "fitted": self.fitted}

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        """Restore the results of a fit from the output of `get_extra_state`."""
        self._task = SerializableConfig.from_description(state["task"])
        self.linear_link = state["linear_link"]
        self.report, self.view, self.fitted = state["report"], state["view"], dict(state["fitted"])

    def save(self, path: str | Path) -> None:
        """Write one safetensors file to `path`; raise `InputError` if there is no fit."""
        self._check_fitted()
        state = self.get_extra_state()
        del state["fitted"]
        serialization.write_learner_file(path, state, self.fitted)

    @classmethod
    def load(
        cls, path: str | Path, module: nn.Module | SerializableConfig | None = None
    ) -> Learner:
        """Read what `save` wrote.

        Args:
            path: The safetensors file.
            module: The user's own network, if the head was fitted on one. An `Architecture` or
                a `Pretrained` replaces the stored one, for example after its model has moved.

        Returns:
            The fitted learner.

        Raises:
            InputError: The file is missing or damaged, or names a class that is not defined.
        """
        description, tensors = serialization.read_learner_file(path)
        return serialization.restore_learner(Learner, {**description, "fitted": tensors}, module)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, *, module: nn.Module | None = None, **_: Any
    ) -> Learner:
        """Read a Lightning checkpoint, unpickling nothing but tensors and plain data.

        The arguments, result and errors are those of `load`.
        """
        state = serialization.read_checkpoint_state(checkpoint_path)
        return serialization.restore_learner(Learner, state, module)


class _LazyBatch:
    """A slice of rows that has not been read, and the list to which its scores are appended.

    It is not a dataclass or a collection, so Lightning passes it on unchanged.
    """

    def __init__(
        self, rows: Rows, row_slice: slice, output_device: torch.device, outputs: list[Tensor]
    ) -> None:
        self.rows, self.row_slice = rows, row_slice
        self.output_device, self.outputs = output_device, outputs


def _check_row_type(rows: Rows, task: Task) -> None:
    if isinstance(rows, Choices) != (task.type is TaskType.CHOICE):
        hint = "Pass its rows" if isinstance(rows, Choices) else "Pass Choices(choices, prompts)"
        raise InputError(
            f"x does not suit a {task.kind} task: only a choice task takes Choices. {hint}."
        )


def _to_normal_tensor(values: Tensor) -> Tensor:
    """Copy an inference tensor, which autograd cannot use."""
    return values.clone() if values.is_inference() else values
