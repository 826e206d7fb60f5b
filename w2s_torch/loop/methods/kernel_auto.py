"""The search of `Auto` on the tangent kernel of a pretrained model."""

from dataclasses import dataclass, replace

from w2s_torch.learners import Learner
from w2s_torch.learners.ntk_pretrained import PretrainedTangentHead
from w2s_torch.loop.method import MethodInput, MethodOutput
from w2s_torch.loop.methods.derived_features import DerivedFeatureMethod, get_raw_rows
from w2s_torch.utils.errors import InputError

_MODEL_HINT = "Set strong=ntk_lora, or pass NTKHead(Pretrained(name, lora=LoRA()), Ridge())."


@dataclass(frozen=True)
class KernelAuto(DerivedFeatureMethod):
    """Fit `Auto` on the tangent kernel of an `NTKHead(Pretrained(...))`.

    The pool's kernel is factorized as K = Φ·Φᵀ, and `Auto` runs on the rows of Φ. The student is an
    `NTKHead` with that probe's scores, and has a bias. The strong learner's own solver fits only
    the ceiling and strong_clean.

    Attributes:
        use_clean: As in `Auto`.

    Raises:
        InputError: `use_clean` is invalid.
    """

    stored_name = "KernelAuto"

    def build_default_learner(self) -> Learner:
        """Raise `InputError`, since there is no default model."""
        raise InputError(f"kernel_auto requires a model to linearize. {_MODEL_HINT}")

    def get_learners(self, strong: Learner) -> tuple[Learner, ...]:
        """Return `strong`; raise `InputError` unless it linearizes a `Pretrained` model."""
        if not isinstance(strong, PretrainedTangentHead):
            raise InputError(
                f"kernel_auto linearizes a pretrained model, and strong={strong!r:.60} does not. "
                f"{_MODEL_HINT}"
            )
        return (strong,)

    def fit_student(self, inputs: MethodInput, strong: Learner) -> MethodOutput:
        """Fit the mixture, and return the output of `Auto` with each probe as an `NTKHead`."""
        runner, head = inputs.runner, strong.clone()
        assert isinstance(head, PretrainedTangentHead)
        with runner.measure_time("student"):
            head.to(runner.device)
            features, convert_probe = head.factorize_kernel(*get_raw_rows(inputs), runner.group)
        output = self._fit_auto(inputs, features, keep_scales=True)[0]
        with runner.measure_time("student"):
            extras = {name: convert_probe(probe) for name, probe in output.extra_students.items()}
            return replace(output, student=convert_probe(output.student), extra_students=extras)
