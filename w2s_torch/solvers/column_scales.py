"""Per-column statistics, and the test for columns of mixed scales."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from w2s_torch.utils.distributed import ProcessGroup
from w2s_torch.utils.errors import InputError

type Scaling = bool | Literal["outliers"]
"""Which columns are divided by their own standard deviation: all, none, or the outliers."""

_MAX_RATIO = 16.0  # of a column's magnitude to the median magnitude, in either direction
_MAX_SPARSE_RATIO = 1000.0  # the same, for a small column that varies in few rows
_MAX_DECILE_RATIO = 8.0
_MAX_GAP = 5.0  # between consecutive sorted magnitudes
_MIN_VARYING_ROWS = 4
_MIN_DENSITY = 0.1
_MARGIN_ROWS = 30  # magnitudes from n rows are noisy: the ratios grow by the factor 1 + 30/n
_MIN_EMBEDDING_WIDTH = 100
_MAX_OUTLIER_FRACTION = 0.1
_DEAD_RATIO = 1e-6
_MAX_DEAD_FRACTION = 0.01
_ROUNDING_ULPS = 16


@dataclass(frozen=True)
class ColumnStatistics:
    """Statistics of the deviations z of d columns from a typical value of each; float64.

    Attributes:
        deviation: [d] the standard deviation, or the root mean square of uncentered columns.
        magnitude: [d] √(Σz⁴/Σz²), the size of a column's nonzero deviations. Unlike `deviation`,
            it is not small for a sparse column, such as a border pixel or a rare word.
        varying_rows: [d] (Σz²)²/Σz⁴, the effective number of rows in which a column varies.
        offset: [d] the absolute value that the deviations are measured from.
        row_count: The number of rows.
    """

    deviation: Tensor
    magnitude: Tensor
    varying_rows: Tensor
    offset: Tensor
    row_count: int

    @classmethod
    def from_batches(
        cls,
        batches: Iterable[Tensor],
        row_count: int,
        pivot: Tensor,
        center: bool,
        group: ProcessGroup,
    ) -> ColumnStatistics:
        """Accumulate the statistics in one pass, summed over the processes of a job.

        Args:
            batches: This process's rows, as float64 [b, d] batches.
            row_count: The number of rows over all processes.
            pivot: [d] a typical value of each column.
            center: If false, measure the deviations from 0 instead of `pivot`.
            group: The processes that hold the other rows.

        Returns:
            The statistics of all rows, on every process.
        """
        origin = pivot if center else torch.zeros_like(pivot)
        sums = pivot.new_zeros(3, len(pivot))
        for batch in batches:
            powers = batch - origin
            sums[0] += powers.sum(0)
            sums[1] += powers.square_().sum(0)
            sums[2] += powers.square_().sum(0)
        first_moment, second_moment, fourth_moment = group.all_reduce_sum(sums) / row_count
        variance = (second_moment - first_moment.square()).clamp(min=0) if center else second_moment
        return cls(
            deviation=variance.sqrt(),
            magnitude=(fourth_moment / second_moment).nan_to_num(0.0, torch.inf).sqrt(),
            varying_rows=(row_count * second_moment.square() / fourth_moment).nan_to_num(0.0),
            offset=origin.abs(),
            row_count=row_count,
        )

    def choose_scaling(self, dtype: torch.dtype) -> Scaling:
        """Return False unless the magnitudes differ more than those of pixels and embeddings do.

        They do if there are outlier columns, or if the other dense columns (those that vary in a
        tenth of the rows) pass `_has_uneven_magnitudes`. A few outliers beside an embedding give
        "outliers", since standardizing the embedding would amplify its nearly dead units.

        Args:
            dtype: The dtype of the fit, which determines the rounding error of a column.

        Returns:
            True to standardize all columns, "outliers" for the outliers only, or False.
        """
        is_active, is_outlier = self._find_active_columns(), self._find_outliers(dtype)
        is_regular = is_active & ~is_outlier
        if _has_uneven_magnitudes(self.magnitude[is_regular & self._is_dense], self._margin):
            return True
        if not is_outlier.any():
            return False
        min_width = max(_MIN_EMBEDDING_WIDTH, int(is_outlier.sum()) / _MAX_OUTLIER_FRACTION)
        return "outliers" if is_regular.sum() >= min_width else True

    def compute_scales(self, scaling: Scaling, dtype: torch.dtype) -> Tensor:
        """Return [d] positive divisors: `deviation`, or one that keeps a constant column small.

        With `scaling="outliers"`, the other columns share the root mean square of theirs.

        Args:
            scaling: True or "outliers".
            dtype: The dtype of the fit, which determines the rounding error of a column.
        """
        is_active, deviation = self._find_active_columns(), self.deviation
        median = float(deviation[is_active].median()) if is_active.any() else 1.0
        if scaling == "outliers":
            is_regular = is_active & ~self._find_outliers(dtype)
            deviation = torch.where(
                is_regular, deviation[is_regular].square().mean().sqrt(), deviation
            )
        return torch.where(is_active, deviation, self.offset.clamp(min=median))

    @property
    def _margin(self) -> float:
        return 1 + _MARGIN_ROWS / self.row_count

    @property
    def _is_dense(self) -> Tensor:
        return self.varying_rows >= _MIN_VARYING_ROWS + _MIN_DENSITY * self.row_count

    def _find_outliers(self, dtype: torch.dtype) -> Tensor:
        """Return a [d] mask of the columns over 16 times larger or smaller than the median one.

        A small sparse column must be 1,000 times smaller. A column's rounding error in `dtype`
        counts as a magnitude, since centering does not remove it.
        """
        is_active = self._find_active_columns()
        if not is_active.any():
            return is_active
        median = self.magnitude[is_active].median()
        rounding = _ROUNDING_ULPS * torch.finfo(dtype).eps * self.offset
        is_large = self.magnitude.maximum(rounding) > self._margin * _MAX_RATIO * median
        max_ratio = self._margin * torch.where(self._is_dense, _MAX_RATIO, _MAX_SPARSE_RATIO)
        is_measured = is_active & (self.varying_rows >= _MIN_VARYING_ROWS)
        return is_large | (is_measured & (self.magnitude * max_ratio < median))

    def _find_active_columns(self) -> Tensor:
        """Return a [d] mask that excludes constant columns and an encoder's few dead units.

        all-MiniLM-L6-v2, for example, has three of 384 columns below 10⁻⁸ of the median.
        """
        is_varying = self.deviation > _ROUNDING_ULPS * torch.finfo(torch.float64).eps * self.offset
        is_dead = is_varying & (self.magnitude < _DEAD_RATIO * self.magnitude.median())
        if is_dead.sum() > _MAX_DEAD_FRACTION * len(is_dead):
            return is_varying
        return is_varying & ~is_dead


def _has_uneven_magnitudes(magnitude: Tensor, margin: float) -> bool:
    """Test for a decile ratio above 8, or a 5-fold gap below most of the squared magnitude."""
    if len(magnitude) < 2:
        return False
    ascending, decile = magnitude.sort().values, len(magnitude) // 10
    is_minority = ascending.square().cumsum(0)[:-1] < ascending.square().sum() / 2
    has_gap = (is_minority & (ascending[1:] > margin * _MAX_GAP * ascending[:-1])).any()
    return bool(has_gap or ascending[-1 - decile] > margin * _MAX_DECILE_RATIO * ascending[decile])


def check_scaling(key: str, value: object) -> None:
    """Raise `InputError` unless `value` is a `Scaling` or None."""
    if not (isinstance(value, bool | None) or (isinstance(value, str) and value == "outliers")):
        raise InputError(f"{key}={value!r} must be True, False, 'outliers' or None.")
