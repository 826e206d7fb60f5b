"""`RunSummary`, the typed content of `result.json`."""

from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import cache
from typing import Any, Self

from w2s_torch.utils.errors import InputError

FORMAT = 1

type Interval = list[float]
type Curve = list[dict[str, float]]


@dataclass(kw_only=True, eq=False)
class JsonRecord(MutableMapping[str, Any]):
    """A dataclass that converts to and from a JSON object without loss.

    It is also a mapping of that object's keys to plain values. A field that defaults to None is
    omitted from the object while it is None, unless it was assigned by key.

    Attributes:
        extra: The keys that are not fields, and the optional fields that are stored as null.
    """

    extra: dict[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build a record from a JSON object.

        Args:
            values: The object. Unknown keys are kept in `extra`.

        Returns:
            A record whose `to_dict()` equals `values`.

        Raises:
            InputError: `values` or a nested record is not a mapping, or lacks a required key.
        """
        if not isinstance(values, Mapping):
            raise InputError(f"{cls.__name__} requires a mapping, not {type(values).__name__}.")
        required = [
            name
            for name, item in cls._get_fields().items()
            if item.default is MISSING and item.default_factory is MISSING
        ]
        if missing := [name for name in required if name not in values]:
            raise InputError(f"{cls.__name__} requires the keys {', '.join(missing)}.")
        record = cls(**{name: values[name] for name in required})
        record.update(values)
        return record

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object. It shares its plain lists and dicts with this record."""
        return dict(self)

    @classmethod
    @cache
    def _get_fields(cls) -> dict[str, Field[Any]]:
        return {item.name: item for item in fields(cls) if item.name != "extra"}

    def _has_field_value(self, key: str) -> bool:
        item = self._get_fields().get(key)
        return item is not None and (item.default is not None or getattr(self, key) is not None)

    def __getitem__(self, key: str) -> Any:
        value = getattr(self, key) if self._has_field_value(key) else self.extra[key]
        if isinstance(value, dict) and any(isinstance(v, JsonRecord) for v in value.values()):
            return {name: record.to_dict() for name, record in value.items()}
        return value.to_dict() if isinstance(value, JsonRecord) else value

    def __setitem__(self, key: str, value: Any) -> None:
        item = self._get_fields().get(key)
        self.extra.pop(key, None)
        if item is None or (value is None and item.default is None):
            self.extra[key] = value
        if item is not None:
            parse = item.metadata.get("parse")
            setattr(self, key, parse(value) if parse and value is not None else value)

    def __delitem__(self, key: str) -> None:
        item = self._get_fields().get(key)
        if key not in self or (item is not None and item.default is not None):
            raise KeyError(key)
        self[key] = None
        del self.extra[key]

    def __iter__(self) -> Iterator[str]:
        names = dict.fromkeys(filter(self._has_field_value, self._get_fields()))
        return iter(names | self.extra)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(kw_only=True, eq=False)
class RowCounts(JsonRecord):
    """The `sizes` entry.

    Attributes:
        n: Clean rows.
        m: Pool rows.
        n_test: Test rows.
        pseudolabelled: Pool rows that `generate_pseudolabels` labeled for the student.
        scored: Test rows on which the arms are compared; None if there are none.
        n_validation: Validation rows, whose true labels the objective reads.
        labels_used: With such rows, n + n_validation.
        held_out: Rows that were removed from the pool for the objective. `m` excludes them.
    """

    n: int
    m: int
    n_test: int
    pseudolabelled: int = 0
    scored: int | None = None
    n_validation: int | None = None
    labels_used: int | None = None
    held_out: int | None = None


@dataclass(kw_only=True, eq=False)
class ErrorCounts(JsonRecord):
    """The `errors` entry: counts of test labels, or fractions of all rows in an exact run.

    Attributes:
        copied: Both the teacher and the student are wrong.
        fixed: Only the teacher is wrong.
        added: Only the student is wrong.
        copied_exactly: Both are wrong, and predict the same class.
    """

    copied: float
    fixed: float
    added: float
    copied_exactly: float | None = None


@dataclass(kw_only=True, eq=False)
class TaskSummary(JsonRecord):
    """The `task` entry.

    Attributes:
        kind: `binary`, `multiclass` or `multilabel`.
        classes: The class or label names, in column order.
    """

    kind: str
    classes: list[Any]


@dataclass(kw_only=True, eq=False)
class ArmSummary(JsonRecord):
    """One value of the `arms` entry.

    Attributes:
        learner: The output of `Learner.describe`.
        report: The learner's `report`.
    """

    learner: dict[str, Any]
    report: dict[str, Any]


@dataclass(kw_only=True, eq=False)
class AllTestRows(JsonRecord):
    """The `all_test_rows` entry: metrics that include the rows on which the teacher abstains.

    Attributes:
        rows: The number of labeled test rows. The other fields are as in `RunSummary`, without
            the `weak` arm.
    """

    rows: int
    accuracy: dict[str, float]
    balanced_accuracy: dict[str, float]
    auc: dict[str, float] | None = None
    exact_match: dict[str, float] | None = None
    label_accuracy: dict[str, list[float]] | None = None


@dataclass(kw_only=True, eq=False)
class SourceSummary(JsonRecord):
    """The statistics of one label source.

    Attributes:
        coverage: The fraction of pool rows on which it votes.
        agreement: The fraction of those votes that equal the majority vote of the other sources,
            on the rows where another source votes; None if there are none.
        accuracy: Its accuracy on the `labeled_rows`; None if there are none.
        labeled_rows: The clean, pool and test rows that have its vote and a true label.
        weight: Its weight in the label model; None for majority vote.
    """

    coverage: float
    agreement: float | None
    accuracy: float | None
    labeled_rows: int
    weight: float | None


@dataclass(kw_only=True, eq=False)
class LabelSourcesSummary(JsonRecord):
    """The `label_sources` entry.

    Attributes:
        aggregation: The `weak` arm: `label_model` or `majority_vote`.
        coverage: The fraction of pool rows on which any source votes.
        majority_vote_accuracy: The accuracy of majority vote on the test rows of the `weak` arm.
        sources: The statistics of each source, by name.
    """

    aggregation: str
    coverage: float
    majority_vote_accuracy: float | None
    sources: dict[str, SourceSummary] = field(
        metadata={
            "parse": lambda sources: {
                name: SourceSummary.from_dict(item) for name, item in dict(sources).items()
            }
        }
    )


def _parse_arms(arms: Mapping[str, Any]) -> dict[str, ArmSummary]:
    return {name: ArmSummary.from_dict(arm) for name, arm in dict(arms).items()}


@dataclass(kw_only=True, eq=False)
class RunSummary(JsonRecord):
    """Everything measured in one run. Each dict of metrics is keyed by arm name.

    Attributes:
        format: The version of the file format.
        accuracy: Test accuracy; for several labels, the mean over labels.
        gain: student − weak accuracy.
        gain_interval: Its 95% paired bootstrap interval.
        pgr: The performance gap recovered, gain/(ceiling − weak).
        pgr_interval: Its 95% paired bootstrap interval.
        pgr_reliable: Whether `pgr` is precise enough to report.
        agreement: The fraction of test predictions that the student and the teacher share.
        errors: The overlap of the teacher's and the student's errors.
        reasons: The reason for each null, by dotted key, and for a false `pgr_reliable`.
        notes: Messages to read with the result.
        sizes: Row counts.
        balanced_accuracy: The mean recall over classes.
        exact_match: For several labels, the fraction of rows with every label correct.
        label_accuracy: For several labels, the accuracy of each.
        argmax_accuracy: In an exact multilabel run, the accuracy of the top-scoring label.
        auc: For two classes, the area under the ROC curve.
        auc_pgr: PGR in that area, if the teacher and the ceiling have one.
        auc_pgr_interval: Its 95% interval, from DeLong's covariance and Fieller's theorem.
        auc_pgr_reliable: Whether `auc_pgr` is precise enough to report.
        objective: The value that a sweeper minimizes, if the data has a validation split.
        objective_name: `validation_error` or `pseudolabel_loss`.
        ceiling_split: `clean` if the ceiling was fitted on the clean rows, not on the pool.
        intervals: How the intervals were computed.
        all_test_rows: Present if the teacher abstains on labeled test rows.
        predicted_classes: The number of distinct classes that `weak` and `student` predict.
        student_at_chance: Whether the student is not significantly better than chance.
        survival: For Gaussian data, the weight on the true direction.
        contamination: For Gaussian data, the norm of the remaining weights.
        theory: The output of `ExactEvaluator.predict_theory`.
        spectrum: The output of `spectra.describe_spectra`.
        label_sources: Present if the teacher combines several sources.
        exact: Whether the metrics are population values, not estimates from test rows.
        task: The task type and classes.
        pseudolabels: `hard`, `soft` or `logits`.
        method: The method's settings and report.
        arms: The description and report of each fitted learner.
        data: `W2SData.metadata`.
        curves: The metrics of each step, by the name of the fit.
        timings: Seconds, by the name of the fit or phase.
        versions: The versions of Python and the main packages.
        inputs: In a command-line run, a digest of the input files.
        config: The run's config, which groups runs in a report.
        job: In a sweep, the job's identity.

    Examples:
        >>> from w2s_torch import W2SData, weak_to_strong
        >>> x = [[float(i % 2), i / 100] for i in range(100)]
        >>> data = W2SData.from_arrays(weak=x, strong=x, label=[0, 1] * 50, n=30)
        >>> summary = weak_to_strong(data).summary
        >>> summary.sizes.n, summary["sizes"]["n"]
        (30, 30)
        >>> RunSummary.from_dict(summary.to_dict()) == summary
        True
    """

    format: int
    accuracy: dict[str, float | None]
    gain: float | None
    gain_interval: Interval | None
    pgr: float | None
    pgr_interval: Interval | None
    pgr_reliable: bool | None
    agreement: float | None
    errors: ErrorCounts | None = field(metadata={"parse": ErrorCounts.from_dict})
    reasons: dict[str, str]
    notes: list[str]
    sizes: RowCounts = field(metadata={"parse": RowCounts.from_dict})
    balanced_accuracy: dict[str, float] | None = None
    exact_match: dict[str, float] | None = None
    label_accuracy: dict[str, list[float]] | None = None
    argmax_accuracy: dict[str, float] | None = None
    auc: dict[str, float] | None = None
    auc_pgr: float | None = None
    auc_pgr_interval: Interval | None = None
    auc_pgr_reliable: bool | None = None
    objective: float | None = None
    objective_name: str | None = None
    ceiling_split: str | None = None
    intervals: str | None = None
    all_test_rows: AllTestRows | None = field(
        default=None, metadata={"parse": AllTestRows.from_dict}
    )
    predicted_classes: dict[str, int] | None = None
    student_at_chance: bool | None = None
    survival: dict[str, float] | None = None
    contamination: dict[str, float] | None = None
    theory: dict[str, Any] | None = None
    spectrum: dict[str, Any] | None = None
    label_sources: LabelSourcesSummary | None = field(
        default=None, metadata={"parse": LabelSourcesSummary.from_dict}
    )
    exact: bool
    task: TaskSummary = field(metadata={"parse": TaskSummary.from_dict})
    pseudolabels: str
    method: dict[str, Any]
    arms: dict[str, ArmSummary] = field(metadata={"parse": _parse_arms})
    data: dict[str, Any]
    curves: dict[str, Curve]
    timings: dict[str, float]
    versions: dict[str, str]
    inputs: str | None = None
    config: dict[str, Any] | None = None
    job: Any = None
