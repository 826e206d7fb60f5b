"""`Result`, the fitted arms and the metrics of one run."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from w2s_torch.data.io.arrow_columns import make_label_column, make_probability_column
from w2s_torch.data.io.label_writing import write_labels
from w2s_torch.data.module import W2SData
from w2s_torch.evaluation.predictions import Predictions
from w2s_torch.evaluation.summary import Interval, RunSummary
from w2s_torch.learners import Learner
from w2s_torch.loop.label_model import LabelModel
from w2s_torch.loop.review import build_review_table, make_review_columns
from w2s_torch.loop.runner import FitRunner
from w2s_torch.loop.teacher import Teacher
from w2s_torch.reporting import console, run_files
from w2s_torch.utils import devices
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.output_directory import OutputDirectory
from w2s_torch.utils.write_policy import WritePolicy
lazy from w2s_torch.reporting import WandbRun
lazy from w2s_torch.reporting.plots import run_figures

_TABLE_ARMS = ("weak", "student")


@dataclass(repr=False)
class ArmPredictor:
    """Computes each arm's predictions, and caches those that the predictions table includes.

    Attributes:
        data: The splits.
        learners: The fitted learners by arm name.
        runner: Runs the scoring passes.
        label_model: The teacher's label model, for several sources.
        cache: The predictions by split name and arm name.
    """

    data: W2SData
    learners: dict[str, Learner]
    runner: FitRunner
    label_model: LabelModel | None = None
    cache: dict[tuple[str, str], Predictions] = field(default_factory=dict)

    def predict(self, split_name: str, arm: str) -> Predictions:
        """Return the predictions of `arm` for the split `clean`, `pool` or `test`, on the CPU."""
        if (split_name, arm) in self.cache:
            return self.cache[split_name, arm]
        split = getattr(self.data, split_name)
        if arm == "weak":
            predictions = Teacher(self.runner, self.learners.get(arm), self.label_model).predict(
                split
            )
        else:
            scores = self.runner.compute_scores(self.learners[arm], split.strong)
            predictions = Predictions.from_scores(self.learners[arm], scores)
        predictions = predictions.to(devices.HOST)
        if arm in _TABLE_ARMS:
            self.cache[split_name, arm] = predictions
        return predictions


@dataclass(frozen=True, repr=False)
class Result:
    """The fitted arms and their metrics. Its `repr` is a table of the metrics.

    Attributes:
        summary: The content of `result.json`.
        arms: The fitted learners by arm name. An arm that was not fitted is absent.
        data: The splits on which the arms were evaluated.
    """

    summary: RunSummary
    arms: dict[str, Learner]
    data: W2SData
    _predictor: ArmPredictor

    @property
    def accuracy(self) -> dict[str, float | None]:
        """Test accuracy by arm name; `summary.reasons` explains each None."""
        return self.summary.accuracy

    @property
    def gain(self) -> float | None:
        """The student's accuracy minus the teacher's."""
        return self.summary.gain

    @property
    def pgr(self) -> float | None:
        """The performance gap recovered; None unless the ceiling is above the teacher."""
        return self.summary.pgr

    @property
    def pgr_interval(self) -> Interval | None:
        """The 95% interval of `pgr`, which covers only the sampling of test rows."""
        return self.summary.pgr_interval

    @property
    def teacher(self) -> Learner | None:
        """The fitted teacher; None if the data holds a teacher's outputs."""
        return self.arms.get("weak")

    @property
    def student(self) -> Learner:
        """The fitted student."""
        return self.arms["student"]

    def predictions(self, probabilities: bool = False) -> pa.Table:
        """Build the table of the teacher's and the student's predictions.

        Args:
            probabilities: Add the columns `weak_probs` and `student_probs`.

        Returns:
            One row for each input row in a split, in input order, with the columns `row`, `split`,
            `id` if the data has one, `label`, `weak` and `student`, in the user's label values.
            Pool rows with features also have the `error_score` and `suggested` of `review`.

        Raises:
            InputError: The data is synthetic, so it has no input rows.
        """
        data, tables = self.data, []
        if data.pool.index is None:
            raise InputError("Synthetic rows have no table of predictions.")
        labels_by_split = {
            "clean": data.clean_labels,
            "pool": data.ground_truth.pool,
            "test": data.ground_truth.test,
        }
        for split_name, labels in labels_by_split.items():
            split = getattr(data, split_name)
            if not len(split):
                continue
            columns = {"row": split.index, "split": pa.repeat(split_name, len(split))}
            if data.ids is not None:
                columns["id"] = np.asarray(data.ids)[split.index]
            columns["label"] = make_label_column(data.task, labels)
            for arm in _TABLE_ARMS:
                predictions = self._predictor.predict(split_name, arm)
                columns[arm] = make_label_column(data.task, predictions.class_indices)
                if probabilities:
                    columns[f"{arm}_probs"] = make_probability_column(predictions.probabilities)
            if split_name == "pool":
                columns |= self._review_columns
            tables.append(pa.table(columns))
        return pa.concat_tables(tables, promote_options="default").sort_by("row")

    def review(self) -> pa.Table:
        """Build the table of the pool rows whose weak label is probably wrong, most probable first.

        Returns:
            The columns `row`, `id` and `input` if the data has them, `weak`, `suggested` and
            `error_score`. They come from out-of-fold scores, which use no true pool label.

        Raises:
            InputError: The rows are synthetic, or the strong view is not a feature matrix.
        """
        table = build_review_table(self.data, self.predictions())
        if table is None:
            raise InputError(
                "review requires strong features of shape [rows, d], and at least three weak "
                "labels. Run a probe, such as strong=auto, on encoded inputs."
            )
        return table

    @cached_property
    def _review_columns(self) -> dict[str, pa.Array]:
        teacher = self._predictor.predict("pool", "weak").to(self._predictor.runner.data_device)
        return make_review_columns(self.data, teacher)

    def _replace_data(self, data: W2SData) -> Result:
        """Return this result with `data`, which holds the same splits on another device."""
        return replace(self, data=data, _predictor=replace(self._predictor, data=data))

    def save(
        self, output_directory: str | Path, save_probs: bool = False, overwrite: bool = False
    ) -> Path:
        """Write the run's files, all or none. They replace those of an earlier run.

        Args:
            output_directory: The destination. Other files in it are left unchanged.
            save_probs: Add probabilities to `predictions.parquet`.
            overwrite: Replace files of the same names that are not unmodified earlier outputs.

        Returns:
            The output directory.

        Raises:
            InputError: Such a file exists, and `overwrite` is false.
        """
        with OutputDirectory(output_directory, WritePolicy(overwrite=overwrite)) as outputs:
            self.stage_files(outputs.staging, save_probs)
        return outputs.path

    def stage_files(self, staging: Path, save_probs: bool = False) -> None:
        """Write the run's files below the `staging` directory of an `OutputDirectory`."""
        predictions = None if self.data.pool.index is None else self.predictions(save_probs)
        run_files.stage_run(staging, self.summary, predictions, self.student.save)
        if predictions is not None and self._review_columns:
            write_labels(staging / run_files.REVIEW, self.review())

    def figures(self) -> dict[str, Any]:
        """Return those Matplotlib figures that apply: arms, training, penalties, spectrum."""
        return run_figures.plot_run(self.summary)

    def to_wandb(self, project: str | None = None, **settings: Any) -> None:
        """Log this result as one W&B run.

        Args:
            project: The W&B project.
            **settings: Other arguments of `reporting.WandbRun`.
        """
        with WandbRun(project, **{"config": self.summary.config or {}, **settings}) as run:
            run.log(self)

    def __repr__(self) -> str:
        return console.format_summary(self.summary)
