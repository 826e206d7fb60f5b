"""The base of the methods that run `Auto` on features that they compute from texts or images."""

from dataclasses import dataclass, replace

from torch import Tensor

from w2s_torch.data.choices import Choices, get_flat_rows
from w2s_torch.data.module import Split
from w2s_torch.data.rows import RawRows, Rows
from w2s_torch.learners.pretrained import PretrainedHead
from w2s_torch.loop.method import Method, MethodInput, MethodOutput
from w2s_torch.loop.methods.auto.cross_fit import RefitCache
from w2s_torch.loop.methods.auto.method import Auto
from w2s_torch.utils.errors import InputError


@dataclass(frozen=True)
class DerivedFeatureMethod(Method):
    """A method that fits `Auto` on its own features of the pool and the clean rows.

    Attributes:
        use_clean: As in `Auto`. Under a teacher on a `Pretrained` model, `select` runs as `none`
            and `train` is refused, since both would refit that teacher five times.

    Raises:
        InputError: `use_clean` is not `select`, `train` or `none`.
    """

    stored_name = "DerivedFeatureMethod"

    use_clean: str = "select"

    def __post_init__(self) -> None:
        Auto(self.use_clean)

    def prepare_inputs(self, inputs: MethodInput) -> MethodInput:
        """Prepare `inputs` as `Auto` does. Under a pretrained teacher, refuse `train`."""
        auto = self._build_auto(inputs)
        if auto.use_clean != self.use_clean:
            cause = f"use_clean={self.use_clean} would refit the pretrained teacher five times"
            hint = (
                "To use true labels, hold them out of the teacher's training, and pass its outputs "
                "as weak_probs."
            )
            if self.use_clean == "train":
                raise InputError(f"{cause}. {hint}")
            note = f"{cause}, so no true label was used. {hint}"
            inputs = replace(inputs, notes=(*inputs.notes, note))
        return auto.prepare_inputs(inputs)

    def _build_auto(self, inputs: MethodInput) -> Auto:
        is_pretrained = isinstance(inputs.teacher.learner, PretrainedHead)
        return Auto("none" if is_pretrained else self.use_clean)

    def _fit_auto(
        self,
        inputs: MethodInput,
        features: list[Tensor],
        keep_scales: bool = False,
        refit_cache: RefitCache | None = None,
    ) -> tuple[MethodOutput, Rows]:
        """Fit `Auto` on the `features` of `get_raw_rows`. Return its output and the pool's rows."""

        def replace_view(split: Split, values: Tensor) -> Split:
            rows = Rows(values, keep_scales=keep_scales)
            if isinstance(split.strong, Choices):
                rows = Choices.from_flat(rows, split.strong.layout)
            return replace(split, strong=rows)

        pool, clean = (
            replace_view(inputs.pool, features[0]),
            replace_view(inputs.clean, features[1]),
        )
        auto, inputs = self._build_auto(inputs), replace(inputs, pool=pool, clean=clean)
        return auto.fit_student(inputs, auto.build_default_learner(), refit_cache), pool.strong


def get_raw_rows(inputs: MethodInput) -> tuple[RawRows, RawRows]:
    """Return the texts or images of the pool, and of the clean rows; one for each choice."""
    pool, clean = get_flat_rows(inputs.pool.strong), get_flat_rows(inputs.clean.strong)
    assert isinstance(pool, RawRows) and isinstance(clean, RawRows)
    return pool, clean
