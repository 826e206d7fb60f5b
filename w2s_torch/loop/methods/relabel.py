"""Finetuning on the labels of `Auto`, followed by `Auto` on the adapted features."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from w2s_torch.data.targets import Targets
from w2s_torch.evaluation.predictions import Predictions
from w2s_torch.learners import Learner
from w2s_torch.learners.finetune import FineTune
from w2s_torch.learners.warm_start import WarmStartFineTune, compute_features
from w2s_torch.loop.method import MethodInput, MethodOutput
from w2s_torch.loop.methods.auto.cross_fit import RefitCache, to_pseudolabel_logits
from w2s_torch.loop.methods.derived_features import DerivedFeatureMethod, get_raw_rows
from w2s_torch.loop.methods.sampling import select_lowest
from w2s_torch.models import Pretrained
from w2s_torch.models.features import LinearHeadNetwork
from w2s_torch.solvers import CrossEntropy, GradientDescent, Loss
from w2s_torch.solvers.weak_losses import check_fraction
from w2s_torch.utils.errors import InputError, check_type

_TEACHER_WEIGHT = 0.5
# Both keep the loss of confident rows away from zero, so that those rows still move the features.
_LABEL_SMOOTHING = 0.2
_HEAD_SCALE = 0.25
_MODEL_HINT = "Set strong=finetune_full or strong=finetune_lora, or FineTune(Pretrained(name))."
_LABEL_USES = {
    "select": "to estimate the class prior and to weight the probes of each step",
    "train": "as training rows of the probes of each step",
}


@dataclass(frozen=True)
class Relabel(DerivedFeatureMethod):
    """Finetune a pretrained model on labels that `Auto` has corrected, and then refit its head.

    1. `Auto` is fitted on the model's frozen final features, and on those at half of its depth.
       The mean of the two probes' logits, plus half of the teacher's, relabels the pool.
    2. The model is finetuned on the most confident rows of each class, with label smoothing. Its
       head starts from the probe of the final features.
    3. `Auto` is fitted on the adapted features of the whole pool and the teacher's original
       pseudolabels. That probe becomes the head.

    The student is a `FineTune` with a linear head. Steps 1 and 3 each take one forward pass over
    the pool and the clean rows. The ceiling and strong_clean are finetuned plainly.

    Attributes:
        use_clean: As in `Auto`, for every probe. The network is never trained on the clean rows,
            so that they can validate the last probe.
        loss: The loss of the finetuning.
        keep: The fraction of each class that step 2 trains on, in (0, 1].

    Raises:
        InputError: A setting is invalid.

    Examples:
        >>> Relabel(use_clean="none").use_clean
        'none'
    """

    stored_name = "Relabel"

    loss: Loss = field(default_factory=CrossEntropy)
    keep: float = 0.6

    def __post_init__(self) -> None:
        super().__post_init__()
        check_type("loss", self.loss, Loss, "a Loss, such as CrossEntropy()")
        check_fraction("keep", self.keep, zero_allowed=False)

    def build_default_learner(self) -> Learner:
        """Raise `InputError`, since there is no default model."""
        raise InputError(f"relabel requires a model to finetune. {_MODEL_HINT}")

    def get_learners(self, strong: Learner) -> tuple[Learner, ...]:
        """Return `strong`; raise `InputError` unless it finetunes a `Pretrained` model."""
        if not (isinstance(strong, FineTune) and strong.needs.raw_inputs):
            raise InputError(
                f"relabel finetunes a pretrained model, and strong={strong!r:.60} does not. "
                f"{_MODEL_HINT}"
            )
        return (strong,)

    def fit_student(self, inputs: MethodInput, strong: Learner) -> MethodOutput:
        """Run the three steps.

        Args:
            inputs: The teacher, and the texts or images of the clean rows and the pool.
            strong: An unfitted `FineTune(Pretrained(...))`.

        Returns:
            The student. The report has the use and the number of the true labels, the head's
            mixture, `relabeled`, the fraction of the teacher's labels that step 1 changed, and
            `kept`, the number of rows of step 2.
        """
        runner, solver = inputs.runner, strong.solver
        assert isinstance(solver, GradientDescent)
        model = strong.get_settings()["module"]
        refit_cache: RefitCache = {}
        model, labels, head_state = self._relabel_pool(inputs, model, solver.seed, refit_cache)
        indices = select_lowest(-_compute_margins(labels), self.keep, labels.class_indices)

        head_state = {name: _HEAD_SCALE * value for name, value in head_state.items()}
        learner = WarmStartFineTune(model, replace(solver, loss=self.loss), head_state)
        rows, targets = inputs.pool.strong.select(indices), _smooth_labels(labels).select(indices)
        finetuned = runner.fit("student", learner, rows, targets)
        assert isinstance(finetuned, WarmStartFineTune)

        network, (adapted,) = _extract_features(inputs, model, solver.seed, finetuned.fitted)
        output, _ = self._fit_auto(inputs, adapted, refit_cache=refit_cache)
        student = finetuned.to_finetune(_to_head_state(network, output.student, adapted[0]))
        student.linear_link = output.student.linear_link  # the scores are now the probe's
        teacher = inputs.teacher_predictions
        is_changed = (labels.class_indices != teacher.class_indices)[teacher.is_labeled]
        report = {"relabeled": float(is_changed.double().mean()), "kept": len(indices)}
        return MethodOutput(student, output.report | report, notes=self._describe_label_use(output))

    def _relabel_pool(
        self, inputs: MethodInput, model: Pretrained, seed: int, refit_cache: RefitCache
    ) -> tuple[Pretrained, Predictions, dict[str, Tensor]]:
        """Run step 1. Return `model` with its pooling set, the labels and the probe's head."""
        network, layers = _extract_features(inputs, model, seed, {}, include_intermediate=True)
        fits = [self._fit_auto(inputs, features, refit_cache=refit_cache) for features in layers]
        final_scores, intermediate_scores = (
            inputs.runner.compute_scores(output.student, pool_rows) for output, pool_rows in fits
        )
        scores = _add_teacher_logits(inputs, (final_scores + intermediate_scores) / 2)
        probe = fits[0][0].student
        head_state = _to_head_state(network, probe, layers[0][0])
        return network.config, Predictions.from_scores(probe, scores), head_state

    def _describe_label_use(self, output: MethodOutput) -> tuple[str, ...]:
        used, label_count = output.report["used"], output.report["true_labels"]
        if used == "none":
            return ("relabel used no true label.",)
        return (
            f"relabel used {label_count:,} true labels {_LABEL_USES[used]}. "
            "With use_clean=none it uses none, as in the published protocol.",
        )


def _extract_features(
    inputs: MethodInput,
    model: Pretrained,
    seed: int,
    state: dict[str, Tensor],
    include_intermediate: bool = False,
) -> tuple[LinearHeadNetwork, list[list[Tensor]]]:
    """Load `state` into `model`; return the network and each layer's [pool, clean] features."""
    runner, raw_rows = inputs.runner, get_raw_rows(inputs)
    with runner.measure_time("student"):
        network = LinearHeadNetwork(model, raw_rows[0].kind, inputs.task.outputs, seed)
        network.load_state_dict(state, strict=False)
        network.to(runner.device).eval()
        pool, clean = (
            compute_features(network, rows, runner.group, include_intermediate) for rows in raw_rows
        )
    return network, [list(layer) for layer in zip(pool, clean, strict=True)]


def _to_head_state(
    network: LinearHeadNetwork, probe: Learner, pool_features: Tensor
) -> dict[str, Tensor]:
    return network.build_head_state(probe.fitted["weight"], probe.fitted["bias"], pool_features)


def _add_teacher_logits(inputs: MethodInput, scores: Tensor) -> Tensor:
    """Add the teacher's logits, after label smoothing by its rate of disagreement with `scores`.

    The smoothing bounds the logits of hard or overconfident pseudolabels.
    """
    teacher, task_type = inputs.teacher_predictions, inputs.task.type
    is_changed = task_type.predict_indices(scores) != teacher.class_indices
    smoothing = float(is_changed[teacher.is_labeled].float().mean())
    logits = to_pseudolabel_logits(teacher, inputs.pseudolabels).to(scores)
    uniform = task_type.get_uniform_probabilities(scores)
    smoothed = task_type.to_probabilities(logits).lerp(uniform, smoothing)
    return scores + _TEACHER_WEIGHT * task_type.to_logits(smoothed)


def _compute_margins(predictions: Predictions) -> Tensor:
    """Return each row's largest logit minus its second largest; the least over several labels."""
    top_logits = predictions.task.type.group_logits(predictions.scores).topk(2).values
    return (top_logits[..., 0] - top_logits[..., 1]).amin(1)


def _smooth_labels(predictions: Predictions) -> Targets:
    """Return hard labels that are mixed with the uniform distribution over each row's classes."""
    hard = predictions.to_targets("hard")
    uniform = hard.task_type.get_uniform_probabilities(predictions.scores)
    return replace(hard, values=hard.values.lerp(uniform.to(hard.values), _LABEL_SMOOTHING))
