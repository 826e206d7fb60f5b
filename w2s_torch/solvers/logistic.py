"""Logistic regression, run to convergence."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from w2s_torch.data.targets import Targets
from w2s_torch.solvers.base import ExactSolver, Penalty, Solution, scale_columns, validate_penalty
from w2s_torch.solvers.column_scales import Scaling, check_scaling
from w2s_torch.solvers.design import Design
from w2s_torch.solvers.losses import CrossEntropy
from w2s_torch.solvers.penalized import minimize_penalized
from w2s_torch.utils.errors import InputError, check_count, check_number
from w2s_torch.utils.serializable import ABSENT_VALUE


@dataclass(frozen=True)
class Logistic(ExactSolver):
    """L2-regularized logistic regression on hard or soft targets, solved with L-BFGS.

    Minimizes C·Σ wᵢ·cross-entropyᵢ + ½·|W|², as scikit-learn's `LogisticRegression` does.

    Attributes:
        C: The inverse of scikit-learn's `alpha`, or a grid from which the value with the lowest
            validation cross-entropy is selected. None is a grid scaled to the features. The search
            starts at the smallest C, and stops after the minimum once the folds overfit. Validation
            probabilities are clamped to at least 10⁻⁷.
        folds: The number of cross-validation folds. Folds beyond 5,000 validation rows are skipped.
        tolerance: Stop when the objective is estimated to be within this fraction of its minimum.
            None is 10⁻¹² up to a million rows × weights, and 5·10⁻⁸ beyond.
        standardize: Divide each column by its standard deviation before the fit. None does so only
            if `C` is None and the columns have mixed scales. The weights are returned for the
            original columns. "outliers" gives all but the outlier columns one divisor.

    Examples:
        >>> from w2s_torch import LinearProbe
        >>> probe = LinearProbe(Logistic(C=1.0)).fit([[-1.0], [1.0]], [0, 1])
        >>> probe.predict([[-2.0], [0.5]]).tolist()
        [0, 1]
    """

    stored_name = "Logistic"

    C: Penalty = None
    folds: int = 5
    tolerance: float | None = None
    standardize: Scaling | None = field(default=None, metadata={ABSENT_VALUE: False})

    def __post_init__(self) -> None:
        object.__setattr__(self, "C", validate_penalty("C", self.C, zero_allowed=False))
        check_count("folds", self.folds, minimum=2)
        check_scaling("standardize", self.standardize)
        check_number("tolerance", self.tolerance, optional=True)
        if self.tolerance is not None and not 0 < self.tolerance < 1:
            raise InputError(f"tolerance={self.tolerance} must lie between 0 and 1.")

    def fix_choices(self, report: Mapping[str, Any]) -> Self:
        """Return a solver with the `C` and the column scaling that `report` records."""
        return replace(self, C=report["C"], standardize=report.get("standardized", False))

    def _scale_columns(self, design: Design, bias: bool) -> Design:
        return scale_columns(design, self.standardize, bias, is_default=self.C is None)

    def _solve(self, design: Design, targets: Targets, bias: bool) -> Solution:
        penalty: Penalty = None
        if self.C is not None:
            penalty = 1 / self.C if isinstance(self.C, float | int) else [1 / c for c in self.C]
        solution = minimize_penalized(
            design, targets, bias, CrossEntropy(), penalty, self.folds, self.tolerance
        )
        return replace(solution, report={**solution.report, "C": 1 / solution.report["penalty"]})
