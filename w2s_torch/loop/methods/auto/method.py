"""The default student: a mixture of linear students, stacked on the clean rows."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from torch import Tensor

from w2s_torch.data.choices import Choices
from w2s_torch.data.module import Split
from w2s_torch.learners import Learner
from w2s_torch.learners.pretrained import PretrainedHead
from w2s_torch.loop.method import Method, MethodInput, MethodOutput
from w2s_torch.loop.methods.auto.cross_fit import CrossFit, RefitCache
from w2s_torch.loop.methods.auto.ensemble import EnsembleBuilder
from w2s_torch.loop.methods.auto.probes import fit_best_probe
from w2s_torch.loop.methods.choice_mixture import fit_choice_reference, fit_choice_student
from w2s_torch.loop.runner import FitRunner
from w2s_torch.utils.errors import InputError, check_choice
from w2s_torch.utils.serializable import InputRequirements

_LABEL_USES = {
    "select": "to estimate the class prior and to weight students fitted on pseudolabels",
    "train": "as training rows, in addition to the pseudolabels",
}
_NO_LABEL_NOTE = (
    "auto used no true label, so its probabilities are calibrated on the teacher's labels."
)
_ONE_CLASS_NOTE = (
    "All clean rows have the same label, so they cannot estimate the class prior or weight the "
    "candidates, and auto ran as use_clean=none."
)
_PRETRAINED_TEACHER_NOTE = (
    "use_clean=select would finetune the teacher five more times, so auto ran as use_clean=none. "
    "To use the clean rows, set use_clean=train, which makes those refits."
)
_LABEL_SHIFT_NOTE = (
    "The class prior of the pool may differ from that of the clean rows, so auto estimated it "
    "from the teacher's and the students' outputs."
)


@dataclass(frozen=True)
class Auto(Method):
    """Mix ridge and self-trained students into one calibrated `LinearProbe`, which has a bias.

    The ceiling and strong_clean are the best cross-validated probe on their true labels.

    Attributes:
        use_clean: The use of the clean rows' labels. With `select` they estimate the class prior
            and weight candidates fitted on pseudolabels only. With `train` they are also training
            rows. With `none`, or if they hold fewer than two classes, they are not used. Only
            `none` is the published protocol, so its student is always evaluated too. With a
            teacher on a `Pretrained` model, `select` runs as `none`, to avoid five refits of it.

    Raises:
        InputError: `use_clean` is not one of these values.

    Examples:
        >>> Auto(use_clean="none").describe()
        {'type': 'Auto', 'use_clean': 'none'}
    """

    stored_name = "Auto"

    use_clean: str = "select"
    needs: ClassVar[InputRequirements] = InputRequirements()
    requires_features: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_choice("use_clean", self.use_clean, ("select", "train", "none"))

    def prepare_inputs(self, inputs: MethodInput) -> MethodInput:
        """Add the rows on which all sources abstain; with `use_clean=none`, use majority vote."""
        if (pool := inputs.full_pool) is not None:
            inputs = replace(inputs, pool=pool, teacher_predictions=inputs.teacher.predict(pool))
        return inputs.with_majority_vote() if self.use_clean == "none" else inputs

    def fit_student(
        self, inputs: MethodInput, strong: Learner, refit_cache: RefitCache | None = None
    ) -> MethodOutput:
        """Fit the mixture.

        Args:
            inputs: The teacher, the clean rows and the pool.
            strong: Unused; the student is always a `LinearProbe`.
            refit_cache: Shares the teacher's refits with fits on other features of the same rows.

        Returns:
            The student, its mixture weights and, if true labels were used, `student_none`.

        Raises:
            InputError: The strong features are a dict, are constant, or do not fit in memory.
        """
        if self.use_clean == "select" and isinstance(inputs.teacher.learner, PretrainedHead):
            output = replace(self, use_clean="none").fit_student(inputs, strong)
            return replace(output, notes=(*output.notes, _PRETRAINED_TEACHER_NOTE))
        if isinstance(inputs.pool.strong, Choices):
            return fit_choice_student(inputs, self.use_clean)
        if not isinstance(inputs.pool.strong.source, Tensor):
            raise InputError(
                "auto requires one array of strong features, not a dict. Set strong= to a learner."
            )
        if len(inputs.pool) > 1 and inputs.pool.strong.is_constant():
            raise InputError(
                f"The strong features are constant: all {len(inputs.pool):,} pool rows are "
                "identical. Check the strong columns, or the encoder and its inputs."
            )
        use_clean, labels = self.use_clean, inputs.clean_labels
        if use_clean != "none" and (labels == labels[:1]).all():
            use_clean = "none"
        with inputs.runner.measure_time("student"):
            builder = EnsembleBuilder(inputs)
            mixtures = [builder.fit_unsupervised_mixture()]
            if use_clean != "none":
                predict_student = partial(builder.predict_proba, mixtures[0])
                trains_on_clean = use_clean == "train"
                cross_fit = CrossFit(
                    inputs, builder.blocks[0], predict_student, trains_on_clean, refit_cache
                )
                if trains_on_clean:
                    mixtures.append(builder.fit_trained_mixture(cross_fit))
                else:
                    mixtures.append(builder.fit_selected_mixture(cross_fit))
            students = builder.build_probes(mixtures)
        student, label_count = students[-1], 0 if use_clean == "none" else len(inputs.clean)
        report = {
            "used": use_clean,
            "true_labels": label_count,
            "mixture": student.report["mixture"],
        }
        if use_clean == "none":
            is_downgraded = self.use_clean != "none" and len(inputs.clean) > 0
            reasons = (_ONE_CLASS_NOTE,) if is_downgraded else ()
            return MethodOutput(student, report, notes=(*reasons, _NO_LABEL_NOTE))
        note = (
            f"auto used {label_count:,} true labels {_LABEL_USES[use_clean]}. "
            "student_none used none, as in the published protocol."
        )
        notes = (note, _LABEL_SHIFT_NOTE) if cross_fit.has_label_shift else (note,)
        return MethodOutput(student, report, {"student_none": students[0]}, notes)

    def fit_reference(
        self, name: str, runner: FitRunner, strong: Learner, split: Split, labels: Tensor
    ) -> Learner:
        """Fit the best cross-validated probe on true labels; see `Method.fit_reference`."""
        labels = labels.to(runner.data_device)
        if isinstance(split.strong, Choices):
            return fit_choice_reference(name, runner, split.strong, labels)
        return fit_best_probe(name, runner, split.strong, labels)
