"""The settings of the Gaussian model, shared by `data=gaussian` and `w2s-phase`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from w2s_torch.theory.checks import resolve_pool_size, validate_integer
from w2s_torch.theory.ensembles import BiLevel, EnsembleOptions, SubsetEnsemble
from w2s_torch.theory.procedure import SOLVER_NAMES, Procedure, SolverSpec
from w2s_torch.utils.errors import InputError, check_choice

_DEFAULT_U = 1.3
_DEFAULT_STRONG, _DEFAULT_WEAK = BiLevel(2, 0.6, 0.6), BiLevel(1.4, 0.9, 0.5)


@dataclass(frozen=True, kw_only=True)
class ModelSettings(EnsembleOptions):
    """The arguments of a `SubsetEnsemble`, and the numbers of rows drawn from it.

    Values are validated on use, not on construction, so that a grid can contain invalid cells.

    Attributes:
        strong: The student's ensemble, or a dict of p, q and r.
        weak: The teacher's ensemble, or a dict of p, q and r.
        n: Number of clean rows.
        m: Number of pool rows. Set at most one of `m` and `u`.
        u: The exponent in m = ⌊n^u⌋. It is 1.3 if neither is set.
        key_prefix: Prefix of setting names in error messages.
    """

    key_prefix: ClassVar[str] = ""

    strong: BiLevel | Mapping[str, float] = _DEFAULT_STRONG
    weak: BiLevel | Mapping[str, float] = _DEFAULT_WEAK
    n: int = 50
    m: int | None = None
    u: float | None = None

    def build_ensemble(self) -> SubsetEnsemble:
        """Return the validated ensemble.

        Raises:
            InputError: If a setting of the ensemble is invalid.
        """
        return SubsetEnsemble.from_settings(vars(self), self.key_prefix)

    def get_clean_size(self) -> int:
        """Return `n` as an integer.

        Raises:
            InputError: If `n` is not an integer of at least 2.
        """
        return validate_integer(self.key_prefix + "n", self.n, 2)

    def get_pool_size(self) -> int:
        """Return the number of pool rows, from `m` or `u`.

        Raises:
            InputError: If both are set, or a size is invalid.
        """
        return resolve_pool_size(self.get_clean_size(), self.m, self.u, self.key_prefix, _DEFAULT_U)

    def get_pool_exponent(self) -> float:
        """Return `u` as given, so that rounding m cannot cross a threshold; otherwise logₙ m."""
        if self.m is not None:
            return math.log(self.m, self.n)
        return _DEFAULT_U if self.u is None else self.u

    def get_exponents(self, role: str) -> dict[str, float]:
        """Return p, q and r of the `weak` or `strong` ensemble, without validating them."""
        value = getattr(self, role)
        if isinstance(value, BiLevel):
            return {name: getattr(value, name) for name in "pqr"}
        return dict(value) if isinstance(value, Mapping) else {}

    def replace_value(self, key: str, value: float) -> Self:
        """Return a copy in which `key`, such as `u` or `weak.q`, has `value`."""
        field_name, _, exponent = key.partition(".")
        changes: dict[str, Any] = {
            field_name: self.get_exponents(field_name) | {exponent: value} if exponent else value
        }
        return replace(self, **changes)


@dataclass(frozen=True, kw_only=True)
class ProcedureSettings(ModelSettings):
    """A model and the solvers that are fitted on it: one cell of a `w2s-phase` grid.

    Attributes:
        student: The student's solver: `mni`, `averaging` or `ridge`.
        teacher: The teacher's solver. Defaults to `student`.
        alpha: Penalty of each solver that is `ridge`.
        pseudolabels: "hard" or "logits".
    """

    student: str = "mni"
    teacher: str | None = None
    alpha: float | None = None
    pseudolabels: str = "hard"

    def build_procedure(self) -> Procedure:
        """Return the validated procedure.

        Raises:
            InputError: If a setting is invalid, or `alpha` is set and no solver is `ridge`.
        """
        names = {"student": self.student, "teacher": self.teacher or self.student}
        for key, name in names.items():
            check_choice(key, name, SOLVER_NAMES.values())
        if self.alpha is not None and "ridge" not in names.values():
            raise InputError(f"alpha={self.alpha} applies only to ridge. Set student=ridge.")
        strong, weak = (
            SolverSpec(name, (self.alpha or 0) if name == "ridge" else 0) for name in names.values()
        )
        n, m = self.get_clean_size(), self.get_pool_size()
        return Procedure.from_arguments(
            self.build_ensemble(), n, m, None, strong, weak, self.pseudolabels
        )
