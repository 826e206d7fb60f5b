"""Reduced least-squares problems whose solution has the distribution of the full problem's.

The feature distribution and the solvers' scores are rotation invariant, which allows two
reductions.

Columns: apart from the coordinates on which the labels depend, a level affects the fit only through
the Gram matrix of its rows. It is replaced by its Bartlett factor, which has at most as many
columns as rows.

Rows: after the labels and the *narrow* levels are rotated into the first K rows, the other m − K
rows contain only *wide* levels and have zero targets. Averaging ignores these rows, so every level
can be wide. For MNI with m ≤ d they remove m − K degrees of freedom from one wide level. Ridge, and
MNI with m > d, can drop them only if no level is wide.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from w2s_torch.theory import wishart
from w2s_torch.theory.procedure import Stage
from w2s_torch.theory.spectrum import Array, Weights, transpose
from w2s_torch.utils import memory
from w2s_torch.utils.errors import InputError

_MAX_ROWS = 1e28  # above this, the 1/√m noise of a mean is below float64 precision
_MAX_ONEHOT_SCORES = 1e8  # maximum number of scores sampled per multiclass trial
_MAX_SCALE_RATIO = 1e4  # ratio of squared column norms that triggers row balancing


@dataclass(frozen=True)
class Sketch:
    """Layout of a reduced least-squares problem.

    Attributes:
        stage: The full-size fit.
        k: Number of outputs.
        explicit: Per level, the number of leading coordinates that are kept unchanged.
        narrow: Per level, the number of other coordinates that are sampled as columns.
        wide: Per level, the degrees of freedom of the Bartlett factor that replaces the rest.
        row_count: Number K of rows in the reduced problem.
    """

    stage: Stage
    k: int
    explicit: tuple[int, ...]
    narrow: tuple[int, ...]
    wide: tuple[int, ...]
    row_count: int

    @staticmethod
    def from_stage(stage: Stage, k: int, explicit: tuple[int, ...], merge: bool) -> Sketch:
        """Choose the layout with the fewest rows.

        Args:
            stage: The full-size fit.
            k: Number of outputs.
            explicit: Per level, the number of leading coordinates to keep unchanged.
            merge: Whether to merge the remaining coordinates of levels with equal eigenvalues.

        Returns:
            The layout.
        """
        values, m = stage.eigenvalues, stage.row_count
        remaining = [0] * len(values)
        for i, (count, value, explicit_count) in enumerate(
            zip(stage.counts, values, explicit, strict=True)
        ):
            remaining[values.index(value) if merge else i] += count - explicit_count if value else 0
        interpolates = stage.solver_spec.name == "mni" and m <= stage.feature_count

        wide, largest = [0] * len(remaining), remaining.index(max(remaining))
        if stage.solver_spec.name == "averaging":
            wide = remaining
        elif interpolates:
            wide[largest] = remaining[largest]
        narrow = tuple(total - part for total, part in zip(remaining, wide, strict=True))
        row_count = (k if stage.targets == "scores" else 2 * k) + sum(explicit) + sum(narrow)
        if row_count >= m:
            return Sketch(stage, k, explicit, (0,) * len(remaining), tuple(remaining), m)
        if interpolates:
            wide[largest] -= m - row_count
        return Sketch(stage, k, explicit, narrow, tuple(wide), row_count)

    @cached_property
    def _block_widths(self) -> tuple[int, ...]:
        """The widths of the column blocks: every level's explicit, then narrow, then wide."""
        return (*self.explicit, *self.narrow, *(min(self.row_count, count) for count in self.wide))

    @cached_property
    def _column_scales(self) -> Array:
        return np.repeat(np.sqrt(self.stage.eigenvalues * 3), self._block_widths)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of rows, columns and outputs of the reduced problem."""
        return self.row_count, sum(self._block_widths), self.k

    @property
    def bytes_per_trial(self) -> int:
        """Approximate memory, in bytes, to sample and solve one trial."""
        row_count, column_count, k = self.shape
        labeled_count = min(
            wishart.MAX_EXACT_ROWS, wishart.count_drawn_rows(self.stage.row_count, k, "signs")
        )
        return 8 * (
            4 * row_count * column_count
            + 3 * min(row_count, column_count) ** 2
            + 5 * labeled_count * k
        )

    def check_feasible(self) -> None:
        """Check that the fit can be simulated, before anything is allocated.

        Raises:
            InputError: If it exceeds 1e28 rows, 1e8 one-hot scores, or the available memory.
        """
        m, hint = self.stage.row_count, "Use `predict`, which has no size limit."
        if m > _MAX_ROWS:
            raise InputError(
                f"{m:.1e} rows exceed the float64 simulation limit of {_MAX_ROWS:g}. {hint}"
            )
        if self.stage.targets == "onehot" and m * self.k > _MAX_ONEHOT_SCORES:
            raise InputError(
                f"One-hot labels are drawn row by row, and {m:.3g} rows × {self.k} classes "
                f"exceed {_MAX_ONEHOT_SCORES:g}. Use fewer rows, multilabel labels or logits."
            )
        solver_name = self.stage.solver_spec.name
        description = f"Simulating {solver_name} on {m:.3g} rows ({self.row_count:.3g} sketch rows)"
        memory.require_memory(self.bytes_per_trial, description, f"Lower n or m. {hint}")

    def draw_problem(self, rng: np.random.Generator, source: Array) -> tuple[Array, Array]:
        """Sample a batch of reduced problems.

        Args:
            rng: Random generator.
            source: Weights of the labeling functions [draws, Σ explicit, k].

        Returns:
            Features [draws, K, columns] and targets [draws, K, k].
        """
        draws, explicit, _ = source.shape
        if self.row_count < self.stage.row_count:
            z, y = self._draw_rotated_rows(rng, source)
        else:
            z = rng.standard_normal((draws, self.row_count, explicit))
            y = wishart.make_targets(z @ source, self.stage.targets)
        tails = [
            wishart.draw_bartlett_factor(rng, draws, self.row_count, count)
            for count in self.wide
            if count
        ]
        x = np.concatenate([z, *tails], -1)
        x *= self._column_scales
        if self.stage.solver_spec.name == "averaging":  # the solver divides by K instead of m
            y = y * (self.row_count / self.stage.row_count)
        return self._balance_rows(x, y) if self.stage.solver_spec.name == "mni" else (x, y)

    def _draw_rotated_rows(self, rng: np.random.Generator, source: Array) -> tuple[Array, Array]:
        """Sample K rows with the Gram matrix of the m rows of explicit and narrow columns and y."""
        draws, explicit, _ = source.shape
        m, column_count = self.stage.row_count, explicit + sum(self.narrow)
        basis, mixing = _factorize_qr(source)
        label_factor = wishart.draw_labeled_factor(rng, mixing, m, self.stage.targets)
        label_row_count = label_factor.shape[1]
        lower = transpose(
            wishart.draw_bartlett_factor(rng, draws, column_count, m - label_row_count)
        )
        z = np.concatenate([rng.standard_normal((draws, label_row_count, column_count)), lower], 1)
        g, y = np.split(np.pad(label_factor, ((0, 0), (0, column_count), (0, 0))), 2, -1)
        # z is still independent of the labels. Replace its component in the span of `source` by g.
        z[..., :explicit] += (g - z[..., :explicit] @ basis) @ transpose(basis)
        return z, y

    def _balance_rows(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Return an equivalent linear system whose Gram matrix is well conditioned.

        The minimum-norm interpolant depends only on the solution set. At large n the levels' scales
        differ by more than float64 precision, so the small ones would be lost to rounding.
        """
        if self.row_count == self.stage.row_count or not any(self.wide):
            return x, y
        widest_level = max(zip(self.wide, self.stage.eigenvalues, strict=True))
        if max(self.stage.eigenvalues) * self.stage.row_count < _MAX_SCALE_RATIO * math.prod(
            widest_level
        ):
            return x, y
        order = np.argsort(-np.square(x).sum((0, 1)))
        augmented = np.asarray(np.linalg.qr(np.concatenate([x[..., order], y], -1), mode="r"))
        augmented /= np.linalg.norm(augmented[..., : len(order)], axis=-1, keepdims=True)
        return augmented[..., np.argsort(order)], augmented[..., len(order) :]

    def recover_weights(self, solution: Array) -> Weights:
        """Convert solutions of the reduced problem to Λ^½·f.

        Args:
            solution: Fitted weights [draws, columns, k].

        Returns:
            Per level, an array [draws, width, k]: the explicit coordinates, followed by at most k
            that represent all the others.
        """
        blocks = np.split(
            solution * self._column_scales[:, None], np.cumsum(self._block_widths)[:-1], 1
        )
        level_count = len(self.explicit)
        parts = []
        for i in range(level_count):
            remaining = np.concatenate([blocks[level_count + i], blocks[2 * level_count + i]], 1)
            parts.append(
                np.concatenate(
                    [blocks[i], _factorize_qr(remaining)[1] if remaining.size else remaining], 1
                )
            )
        return parts


def _factorize_qr(stack: Array) -> tuple[Array, Array]:
    if stack.shape[-1] > 1:
        return np.linalg.qr(stack)
    norm = np.linalg.norm(stack, axis=1, keepdims=True)
    return stack / np.where(norm > 0, norm, 1), norm
