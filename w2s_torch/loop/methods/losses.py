"""The method that trains the student with a given loss."""

from dataclasses import dataclass, field, replace

from w2s_torch.learners import Learner, LinearProbe
from w2s_torch.loop.method import Method, MethodInput, MethodOutput, Plain
from w2s_torch.solvers import CrossEntropy, GradientDescent, Loss
from w2s_torch.utils.errors import InputError


@dataclass(frozen=True)
class WithLoss(Method):
    """Fit the student by gradient descent on `loss`.

    The ceiling and strong_clean use the strong learner's own loss, since they have true labels.

    Attributes:
        loss: The student's training loss.

    Raises:
        InputError: `loss` is not a `Loss`.
    """

    stored_name = "WithLoss"

    loss: Loss = field(default_factory=CrossEntropy)

    def __post_init__(self) -> None:
        if not isinstance(self.loss, Loss):
            raise InputError(f"loss={self.loss} must be a Loss, such as Confidence().")

    def build_default_learner(self) -> Learner:
        """Return a linear probe that is fitted by gradient descent."""
        return LinearProbe(GradientDescent())

    def get_learners(self, strong: Learner) -> tuple[Learner, ...]:
        """Return `strong`; raise `InputError` unless its solver is `GradientDescent`."""
        self._build_solver(strong)
        return (strong,)

    def fit_student(self, inputs: MethodInput, strong: Learner) -> MethodOutput:
        """Fit a copy of `strong` on the pseudolabels, with `loss`.

        Args:
            inputs: The teacher, the clean rows and the pool.
            strong: The unfitted strong learner.

        Returns:
            The fitted student.

        Raises:
            InputError: The solver of `strong` is not `GradientDescent`.
        """
        student = strong.clone()
        student.solver = self._build_solver(strong)
        return Plain().fit_student(inputs, student)

    def _build_solver(self, strong: Learner) -> GradientDescent:
        if not isinstance(strong.solver, GradientDescent):
            raise InputError(
                f"The loss {type(self.loss).__name__} requires a gradient-based solver, "
                f"not {type(strong.solver).__name__}. Use strong=sgd (GradientDescent)."
            )
        return replace(strong.solver, loss=self.loss)
