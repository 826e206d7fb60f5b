"""The two-stage procedure that is predicted or simulated, and the base class of its results."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from w2s_torch.theory.checks import check_real, resolve_pool_size, validate_integer
from w2s_torch.theory.ensembles import Ensemble
from w2s_torch.theory.measures import ArmMetrics
from w2s_torch.theory.spectrum import Spectrum
from w2s_torch.utils.errors import InputError, check_choice
from w2s_torch.utils.registry import get_stored_name
lazy from w2s_torch.solvers import Averaging, MinNorm, Ridge

ARMS = ("weak", "student", "ceiling", "strong_clean")
"""The four fits that a run compares: the teacher, its student, and the strong model on the true
labels of the pool and of the clean rows."""

SOLVER_NAMES = {"MinNorm": "mni", "Averaging": "averaging", "Ridge": "ridge"}
"""The name in settings of each supported solver, by its `stored_name`."""


@dataclass(frozen=True)
class SolverSpec:
    """Torch-free specification of a solver that the theory supports.

    Attributes:
        name: `mni` is Xᵀ(XXᵀ)⁺y, `averaging` is Xᵀy/m, and `ridge` minimizes |Xf − y|² +
            alpha·|f|².
        alpha: Ridge penalty: positive for `ridge`, otherwise 0.

    Raises:
        InputError: If `name` is unknown or `alpha` is invalid for it.
    """

    name: str
    alpha: float = 0.0

    def __post_init__(self) -> None:
        check_choice("solver", self.name, SOLVER_NAMES.values())
        check_real("alpha", self.alpha, 0)
        if self.name == "ridge" and not self.alpha:
            raise InputError("solver=ridge requires alpha > 0, got alpha=0.")
        if self.name != "ridge" and self.alpha:
            raise InputError(f"alpha={self.alpha} applies only to ridge, not solver={self.name}.")

    @staticmethod
    def from_solver(solver: Any) -> SolverSpec:
        """Convert a solver to its specification.

        Args:
            solver: `MinNorm()`, `Averaging()`, `Ridge(alpha)`, a name, or a `SolverSpec`.

        Returns:
            The specification. `Ridge(0)` maps to `mni`.

        Raises:
            InputError: If the solver is unsupported or has no single fixed penalty.
        """
        if isinstance(solver, SolverSpec | str):
            return SolverSpec(solver) if isinstance(solver, str) else solver
        name = SOLVER_NAMES.get(get_stored_name(type(solver)))
        alpha = getattr(solver, "alpha", 0.0)
        if name is None or not isinstance(alpha, int | float):
            raise InputError(
                f"The theory does not cover {solver}. "
                "Use MinNorm(), Averaging(), or Ridge(alpha) with one given penalty."
            )
        return SolverSpec("mni") if name == "ridge" and alpha == 0 else SolverSpec(name, alpha)

    def build_solver(self) -> Any:
        """Return the `w2s_torch.solvers` instance that implements this specification."""
        if self.name == "ridge":
            return Ridge(alpha=self.alpha)
        return MinNorm() if self.name == "mni" else Averaging()


@dataclass(frozen=True)
class Procedure:
    """A teacher fitted on n clean rows, and a student fitted on m of its pseudolabels.

    Attributes:
        spectrum: Feature and label distribution.
        n: Number of clean rows.
        m: Number of pseudolabels.
        weak: The teacher's solver.
        strong: Solver of the other three arms.
        pseudolabels: "hard" or "logits".
    """

    spectrum: Spectrum
    n: int
    m: int
    weak: SolverSpec
    strong: SolverSpec
    pseudolabels: str

    @staticmethod
    def from_arguments(
        ensemble: Ensemble,
        n: int,
        m: int | None = None,
        u: float | None = None,
        solver: Any = "mni",
        weak_solver: Any = None,
        pseudolabels: str = "hard",
    ) -> Procedure:
        """Validate the arguments of `predict` or `simulate` and build their procedure.

        Args:
            ensemble: A `SubsetEnsemble` or a `Spectrum`.
            n: Number of clean rows.
            m: Number of pseudolabels.
            u: Alternative to `m`, which sets m = ⌊n^u⌋.
            solver: Any value that `SolverSpec.from_solver` accepts.
            weak_solver: The teacher's solver. Defaults to `solver`.
            pseudolabels: "hard" or "logits".

        Returns:
            The procedure, with the ensemble evaluated at `n`.

        Raises:
            InputError: If an argument is invalid.
        """
        check_choice("pseudolabels", pseudolabels, ("hard", "logits"))
        n, strong = validate_integer("n", n), SolverSpec.from_solver(solver)
        weak = strong if weak_solver is None else SolverSpec.from_solver(weak_solver)
        return Procedure(ensemble.at(n), n, resolve_pool_size(n, m, u), weak, strong, pseudolabels)

    def get_stage(self, arm: str) -> Stage:
        """Return the specification of the fit that produces an arm.

        Args:
            arm: `weak`, `student`, `ceiling` or `strong_clean`.

        Raises:
            InputError: If `arm` is not an arm.
        """
        check_choice("arm", arm, ARMS)
        role = "weak" if arm == "weak" else "strong"
        targets = "onehot" if self.spectrum.labels == "multiclass" else "signs"
        return Stage(
            counts=self.spectrum.counts,
            eigenvalues=self.spectrum.get_eigenvalues(role),
            row_count=self.m if arm in ("student", "ceiling") else self.n,
            solver_spec=getattr(self, role),
            targets="scores" if (arm, self.pseudolabels) == ("student", "logits") else targets,
        )


@dataclass(frozen=True)
class Stage:
    """Specification of one least-squares fit.

    Attributes:
        counts: Number of coordinates in each level.
        eigenvalues: The learner's eigenvalue in each level, 0 where the level is unused.
        row_count: Number of training rows.
        solver_spec: The solver.
        targets: Encoding of the labeling function's scores: `signs`, `onehot` or `scores`.
    """

    counts: tuple[int, ...]
    eigenvalues: tuple[float, ...]
    row_count: int
    solver_spec: SolverSpec
    targets: str

    @property
    def feature_count(self) -> int:
        """The number d of coordinates with a nonzero eigenvalue."""
        return sum(
            count for count, value in zip(self.counts, self.eigenvalues, strict=True) if value
        )


@dataclass(frozen=True)
class Outcome(ABC):
    """Metrics of the four arms of a procedure, each computed on first access.

    Attributes:
        procedure: The procedure that is evaluated.
    """

    procedure: Procedure

    @abstractmethod
    def arm(self, name: str) -> ArmMetrics:
        """Return the metrics of one arm.

        Args:
            name: `weak`, `student`, `ceiling` or `strong_clean`.

        Raises:
            InputError: If `name` is not an arm.
        """

    @property
    def weak(self) -> Any:
        """The teacher's accuracy."""
        return self.arm("weak").accuracy

    @property
    def student(self) -> Any:
        """The student's accuracy."""
        return self.arm("student").accuracy

    @property
    def ceiling(self) -> Any:
        """The accuracy of the strong model on m true labels."""
        return self.arm("ceiling").accuracy

    @property
    def strong_clean(self) -> Any:
        """The accuracy of the strong model on n true labels."""
        return self.arm("strong_clean").accuracy
