"""The design of a linear probe: explicit features, streamed a batch at a time."""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from w2s_torch.data.choice_layout import ChoiceLayout
from w2s_torch.data.rows import Index, Rows, iter_slices
from w2s_torch.solvers.column_scales import ColumnStatistics, Scaling
from w2s_torch.solvers.design import Design, VjpFunction, compute_weighted_mean
from w2s_torch.utils import blas, devices, memory
from w2s_torch.utils.distributed import SINGLE_PROCESS, ProcessGroup
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.progress import track_progress

_BATCH_VALUES = 2**21
_SAMPLE_ROWS = 256
_PIVOT_ROWS = 15
_STATISTICS_VALUES = 2**17
_MEMORY_HINT = "Use fewer rows or features, or the GradientDescent solver."


def get_block_values(device: torch.device) -> int:
    """Return the number of values that one batch of a pass over the rows holds on `device`."""
    return devices.scale_chunk_size(_BATCH_VALUES, device, 32)


class Moments(NamedTuple):
    """Weighted second moments of the rows, in float64.

    Attributes:
        covariance: [d, d] Σ w·x·xᵀ.
        cross: [d, k] Σ w·x·yᵀ.
        mean: [d] the mean that was subtracted from x; zero without centering.
    """

    covariance: Tensor
    cross: Tensor
    mean: Tensor


class FeatureDesign(Design):
    """A linear design with scores (x/scale − shift)·W, for [d, k] weights W.

    Args:
        rows: [n, ...] features. Each row x is flattened to d values.
        device: The compute device; None uses that of `rows`.
        group: The processes that share each pass over the rows.

    Attributes:
        scale: [d] column divisors, or None.
        scaling: The kind of standardization that produced `scale`.
        shift: [d] values subtracted after scaling, or None.

    Raises:
        InputError: `rows` is a dict or is not numeric.
    """

    def __init__(
        self, rows: Any, device: torch.device | None = None, group: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        self.rows, self.group = Rows(rows), group
        if isinstance(self.rows.source, dict):
            raise InputError("A linear probe takes one array of features, not a dict of them.")
        self.feature_count = math.prod(self.rows.shape[1:])
        self.dtype = torch.float64 if self.rows.dtype == torch.float64 else torch.float32
        self.device = devices.get_float64_device(device or self.rows.source.device)
        self.batch_size = max(
            get_block_values(self.device) // max(self.feature_count, 1),
            min(self.feature_count, 4096),
        )
        self.scale: Tensor | None = None
        self.scaling: Scaling = False
        self.shift: Tensor | None = None
        self._cached_rows: Tensor | None = None
        self._question_means: tuple[Tensor, Tensor] | None = None  # the means, and each row's index

    def __len__(self) -> int:
        return len(self.rows)

    def read_rows(self, rows: Index) -> Tensor:
        """Read a batch of scaled and shifted rows.

        Args:
            rows: A slice or [b] row indices.

        Returns:
            [b, d] features, in this design's dtype and on its device.
        """
        if self._cached_rows is not None:
            return (
                self._cached_rows[rows]
                if isinstance(rows, slice)
                else self._cached_rows.index_select(0, rows.to(self.device))
            )
        x = self.rows[rows]
        x = x.reshape(len(x), self.feature_count).to(self.device)
        if self._question_means is not None:
            means, question_indices = self._question_means
            x = x - means[question_indices[rows]]
        if self.scale is not None:
            x = x / self.scale
        if self.shift is None:
            return x.to(self.dtype)
        promoted_dtype = torch.promote_types(x.dtype, self.dtype)
        return (x.to(promoted_dtype) - self.shift.to(promoted_dtype)).to(self.dtype)

    def with_options(
        self, dtype: torch.dtype | None = None, shift: Tensor | None = None
    ) -> FeatureDesign:
        """Return a design over the same rows with another dtype or an additional shift.

        Args:
            dtype: The new dtype; None keeps the current one.
            shift: [d] values to subtract in addition to the current shift.
        """
        if shift is None and dtype in (None, self.dtype):
            return self
        design = copy.copy(self)
        design.dtype, design._cached_rows = dtype or self.dtype, None
        if shift is not None:
            design.shift = (shift if self.shift is None else self.shift + shift).to(self.dtype)
        return design

    def select(self, rows: Tensor) -> FeatureDesign:
        """Return the design of the rows in the [n] mask `rows`; not after `center_choices`."""
        design = copy.copy(self)
        design.rows, design._cached_rows = self.rows.select(rows), None
        return design

    def center_choices(self, layout: ChoiceLayout) -> FeatureDesign:
        """Return the design of these rows minus their question's mean, with no shift or scale.

        Args:
            layout: The question of each row.

        Raises:
            InputError: The [questions, d] means do not fit in memory.
        """
        description, shape = f"The means of {len(layout):,} rows", (len(layout), self.feature_count)
        memory.require_memory(8 * math.prod(shape), description, "Use fewer rows.", self.device)
        design = FeatureDesign(self.rows, self.device, self.group)
        float64_design = design.with_options(torch.float64)
        means = torch.empty(shape, dtype=torch.float64, device=self.device)
        for questions in iter_slices(len(layout), max(self.batch_size // layout.width, 1)):
            batch, rows = layout.select(questions)
            means[questions] = batch.compute_means(float64_design.read_rows(rows))
        design._question_means = means, layout.question_indices.to(self.device)
        return design

    def rescale(self, scale: Tensor | None) -> FeatureDesign:
        """Return this design with its columns divided by the float64 [d] `scale`, if given."""
        if scale is None:
            return self
        design, scale = copy.copy(self), scale.to(self.device)
        design.scale, design._cached_rows = (
            scale if self.scale is None else self.scale * scale,
            None,
        )
        if self.shift is not None:
            design.shift = self.shift / scale
        return design

    def standardize(self, center: bool, scaling: Scaling | None = None) -> FeatureDesign:
        """Divide each column by its standard deviation if the columns have mixed scales.

        Args:
            center: The fit centers the columns. If false, divide by the root mean square.
            scaling: True or "outliers" replaces the result of `ColumnStatistics.choose_scaling`.

        Returns:
            A design with `scale` and `scaling` set; this design if none applies.

        Raises:
            InputError: A feature is NaN or infinite, or `scaling` contradicts `rows.keep_scales`.
        """
        if self.rows.keep_scales:
            if scaling:
                raise InputError(
                    f"standardize={scaling} would change the spectrum that defines these rows "
                    "(the Gaussian model). Omit it."
                )
            return self
        float64_design = self.with_options(torch.float64)
        pivot = (
            float64_design.read_rows(slice(0, len(self), max(1, len(self) // _PIVOT_ROWS)))
            .median(0)
            .values
        )
        batch_size = max(
            devices.scale_chunk_size(_STATISTICS_VALUES, self.device, 256) // self.feature_count, 8
        )
        batches = map(
            float64_design.read_rows, iter_slices(self.group.get_shard(len(self)), batch_size)
        )
        with blas.use_numpy_threads():
            statistics = ColumnStatistics.from_batches(
                batches, len(self), pivot, center, self.group
            )
        float64_design.check_statistic(statistics.deviation)
        scaling = scaling or statistics.choose_scaling(self.dtype)
        if not scaling:
            return self
        design = self.rescale(statistics.compute_scales(scaling, self.dtype))
        design.scaling = scaling
        return design

    def shift_to_origin(self) -> FeatureDesign:
        """Return a design shifted by a sample mean if that mean would cause cancellation error."""
        with blas.use_numpy_threads():  # avoids contention with NumPy's busy-waiting threads
            sample = self.read_rows(slice(0, len(self), max(1, len(self) // _SAMPLE_ROWS)))
            mean = sample.mean(0)
            has_large_mean = mean.square().sum() > 100 * (sample - mean).square().mean(0).sum()
        return self.with_options(shift=mean) if has_large_mean else self

    def materialize(self) -> FeatureDesign:
        """Return a design that caches the converted rows on its device, if they fit.

        The copies of all processes together may take a quarter of the device's available memory.
        Larger rows are read a batch at a time.
        """
        source = self.rows.source
        is_zero_copy = (
            self.rows.index is None
            and self.shift is None
            and self.scale is None
            and self._question_means is None
            and (source.dtype, source.device) == (self.dtype, self.device)
            and source.is_contiguous()
        )
        if self._cached_rows is not None or not (is_zero_copy or self._fits_in_memory()):
            return self
        design = copy.copy(self)
        if is_zero_copy:
            design._cached_rows = self.read_rows(slice(None))
        else:
            design._cached_rows = torch.empty(
                len(self), self.feature_count, dtype=self.dtype, device=self.device
            )
            for rows in iter_slices(len(self), self.batch_size):
                design._cached_rows[rows] = self.read_rows(rows)
        return design

    def _fits_in_memory(self) -> bool:
        byte_count = len(self) * self.feature_count * self.dtype.itemsize * self.group.world_size
        return memory.can_cache(byte_count, self.device)

    def iter_local_slices(self) -> list[slice]:
        """Return the batch slices of this process's shard; one slice if the rows are cached."""
        is_cached = self._cached_rows is not None
        return list(
            iter_slices(
                self.group.get_shard(len(self)), len(self) if is_cached else self.batch_size
            )
        )

    def zeros(self, outputs: int) -> Tensor:
        """Return [d, outputs] zero weights."""
        return torch.zeros(self.feature_count, outputs, dtype=self.dtype, device=self.device)

    def evaluate(self, weights: Tensor, rows: Index) -> tuple[Tensor, VjpFunction]:
        """Compute the [b, k] scores of `rows` and their VJP function; see `Design.evaluate`."""
        x = self.read_rows(rows)
        return blas.matmul(x, weights.to(x)), lambda residual: blas.matmul(x.T, residual)

    def backward(self, residual: Tensor) -> Tensor:
        """Compute the [d, k] product Xᵀ·residual for an [n, k] `residual`."""
        gradient = self.zeros(residual.shape[1])
        for rows in self.iter_local_slices():
            gradient += blas.matmul(self.read_rows(rows).T, residual[rows].to(self.dtype))
        return self.group.all_reduce_sum(gradient)

    def compute_mean(self, row_weights: Tensor) -> Tensor:
        """Compute the [d] mean of the rows, weighted by the [n] `row_weights`."""
        return self.check_statistic(self.backward((row_weights / row_weights.sum())[:, None])[:, 0])

    def compute_total_variance(self, row_weights: Tensor, outputs: int, center: bool) -> float:
        """Compute Σ wᵢ·|xᵢ − mean|² exactly; the arguments are those of the base method."""
        mean = self.compute_mean(row_weights) * center
        total = row_weights.new_zeros((), dtype=torch.float64)
        for rows in iter_slices(self.group.get_shard(len(self)), self.batch_size):
            norms = (self.read_rows(rows) - mean).norm(dim=1).double()
            total += norms.square() @ row_weights[rows].double()
        return float(self.group.all_reduce_sum(total))

    def compute_moments(self, y: Tensor, row_weights: Tensor, center: bool) -> Moments:
        """Compute the weighted second moments in one pass, with O(d² + batch) memory.

        Args:
            y: [n, k] regression targets.
            row_weights: [n] row weights.
            center: Subtract the weighted means of the rows and of `y`.

        Returns:
            The covariance, the cross moments and the mean.

        Raises:
            InputError: The covariance does not fit in memory, or a feature is not finite.
        """
        description = f"A covariance of {self.feature_count:,} features"
        memory.require_memory(32 * self.feature_count**2, description, _MEMORY_HINT, self.device)
        if center:
            y = y - compute_weighted_mean(y, row_weights)
        is_weighted = bool((row_weights != 1).any())
        covariance = self.zeros(self.feature_count).double()
        sums = self.zeros(y.shape[1] + 1).double()
        for rows in track_progress(self.iter_local_slices(), "Covariance"):
            x, weight = self.read_rows(rows), row_weights[rows, None]
            sums += blas.matmul(x.T, torch.cat([weight * y[rows], weight], 1).to(x))
            covariance += blas.compute_gram((x * weight.sqrt().to(x) if is_weighted else x).T)
        covariance, sums = (
            self.group.all_reduce_sum(covariance),
            self.check_statistic(self.group.all_reduce_sum(sums)),
        )
        mean = sums[:, -1] / row_weights.sum() * center
        covariance.addr_(mean, mean, alpha=-float(row_weights.sum()))
        return Moments(covariance, sums[:, :-1], mean)

    def compute_gram(self) -> Tensor:
        """Compute the Gram matrix X·Xᵀ.

        Returns:
            [n, n] float64 inner products.

        Raises:
            InputError: The matrix does not fit in memory, or a feature is not finite.
        """
        description = f"A Gram matrix of {len(self):,} rows"
        memory.require_memory(40 * len(self) ** 2, description, _MEMORY_HINT, self.device)
        gram = blas.compute_gram(self.read_rows(slice(None))).double()
        self.check_statistic(gram.diagonal())
        return gram

    def check_statistic(self, statistic: Tensor) -> Tensor:
        """Validate that a statistic of the features is finite.

        Args:
            statistic: A tensor computed from all rows.

        Returns:
            `statistic`, unchanged.

        Raises:
            InputError: A feature is NaN or infinite, or the computation overflowed.
        """
        if not statistic.isfinite().all():
            for rows in iter_slices(len(self), self.batch_size):
                check_finite(self.rows[rows], rows.start)
            raise InputError(f"The features overflow {self.dtype}. Scale them down.")
        return statistic


def check_finite(batch: Tensor, first_row: int = 0) -> None:
    """Validate that all features of a batch are finite.

    Args:
        batch: [b, ...] features.
        first_row: The index of the batch's first row in the dataset.

    Raises:
        InputError: A value is NaN or infinite. The message gives its row and column.
    """
    flat = batch.reshape(len(batch), -1)
    for row, column in (~flat.isfinite()).nonzero()[:1].tolist():
        raise InputError(
            f"The features contain {flat[row, column]} in row {first_row + row}, column {column}. "
            "Fix or remove that row."
        )
