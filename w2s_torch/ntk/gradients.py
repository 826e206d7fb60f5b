"""Per-example gradients of k outputs on n rows with respect to one parameter.

A weight matrix that multiplies T tokens of a row has the gradient Σ_t g_t a_tᵀ, where a_t is the
input token and g_t the gradient at the layer's output. `FactoredGradient` stores g and a;
`DenseGradient` stores the sum.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from w2s_torch.data.rows import iter_slices
from w2s_torch.utils import blas, devices

_CHUNK_ELEMENTS = 2**19  # the size of a temporary that fits in the CPU cache
_MIN_BLAS_MULTIPLICATIONS = 2**23  # per row; smaller products are batched with torch.bmm


def get_elementwise_cost(device: torch.device) -> int:
    """Return the time per element of adding two large arrays, in multiplications of a product."""
    return devices.scale_chunk_size(32, device, 4)


def compute_token_products(a: Tensor, b: Tensor) -> Tensor:
    """Compute the inner products of all pairs of tokens.

    Args:
        a: Tokens [n, T, d].
        b: Tokens [m, U, d].

    Returns:
        ⟨a[i, t], b[j, u]⟩ at index [t, i, u, j], of shape [T, n, U, m].
    """
    left = a.transpose(0, 1).flatten(0, 1)
    right = left if a is b else b.transpose(0, 1).flatten(0, 1)
    return blas.matmul(left, right.T).contiguous().view(a.shape[1], len(a), b.shape[1], len(b))


@dataclass(frozen=True)
class TokenInputs:
    """The input tokens of a matrix product.

    Attributes:
        values: [n, T, width].
    """

    values: Tensor

    @property
    def width(self) -> int:
        """The dimension of one token."""
        return self.values.shape[-1]

    @property
    def cost(self) -> float:
        """The number of multiplications that `compute_products` needs for one pair of tokens."""
        return self.width

    def to_matrix(self, dtype: torch.dtype) -> Tensor:
        """Return the tokens as a tensor [n, T, width] of type `dtype`."""
        return self.values.to(dtype)

    def compute_products(self, other: TokenInputs, dtype: torch.dtype) -> Tensor:
        """Compute the inner products with the tokens of `other`.

        Args:
            other: The inputs of the same layer on m rows of U tokens.
            dtype: The type in which the products are computed.

        Returns:
            A tensor [T, n, U, m].
        """
        tokens = self.to_matrix(dtype)
        return compute_token_products(tokens, tokens if other is self else other.to_matrix(dtype))

    def select(self, rows: slice) -> Self:
        """Return the inputs of the rows in the slice `rows`, as a view."""
        return replace(self, values=self.values[rows])


@dataclass(frozen=True)
class EmbeddingInputs(TokenInputs):
    """The one-hot inputs of an embedding table, stored as indices.

    Attributes:
        values: The token ids, [n, T, 1].
        embedding_count: The number of embeddings in the table.
    """

    embedding_count: int

    @property
    def width(self) -> int:
        """The dimension of a one-hot token, which is the number of embeddings."""
        return self.embedding_count

    @property
    def cost(self) -> float:
        """One comparison for each pair of tokens."""
        return 1

    def to_matrix(self, dtype: torch.dtype) -> Tensor:
        """Return the one-hot tokens as a tensor [n, T, width] of type `dtype`."""
        one_hot = self.values.new_zeros((*self.values.shape[:2], self.embedding_count), dtype=dtype)
        return one_hot.scatter_(2, self.values, 1)

    def compute_products(self, other: TokenInputs, dtype: torch.dtype) -> Tensor:
        """Return the inner products [T, n, U, m] with `other`: 1 where two token ids are equal."""
        if not isinstance(other, EmbeddingInputs):
            return super().compute_products(other, dtype)
        return (self.values[..., 0].T[..., None, None] == other.values[..., 0].T).to(dtype)


@dataclass(frozen=True)
class ConvolutionInputs(TokenInputs):
    """The input patches of a convolution, stored without unfolding the image.

    Attributes:
        values: The image, [n, *spatial, channels].
        kernel_size: The kernel size along each spatial axis.
        stride: The stride along each spatial axis.
        padding: The zero padding on both sides of each spatial axis.
        dilation: The dilation along each spatial axis.
    """

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def width(self) -> int:
        """The dimension of one patch: the kernel's volume times the number of channels."""
        return math.prod(self.kernel_size) * self.values.shape[-1]

    @property
    def cost(self) -> float:
        """The multiplications for one pair of patches, by the cheaper of the two algorithms."""
        addition_cost = get_elementwise_cost(self.values.device)
        shifted_sum_cost = self.values.shape[-1] + addition_cost * sum(self.kernel_size)
        return min(shifted_sum_cost, self.width) if set(self.stride) == {1} else self.width

    def to_matrix(self, dtype: torch.dtype) -> Tensor:
        """Return the unfolded patches (im2col) as a tensor [n, T, width] of type `dtype`."""
        image = self.values.to(dtype)
        if any(self.padding):
            image = functional.pad(
                image, [0, 0, *(p for p in self.padding[::-1] for _ in range(2))]
            )
        for axis, (size, stride, dilation) in enumerate(
            zip(self.kernel_size, self.stride, self.dilation, strict=True), start=1
        ):
            image = image.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        return image.movedim(len(self.kernel_size) + 1, -1).reshape(len(image), -1, self.width)

    def compute_products(self, other: TokenInputs, dtype: torch.dtype) -> Tensor:
        """Return the inner products [T, n, U, m] with the patches of `other`.

        At stride 1, the product of two patches is a sum of shifted products of pixels. That form is
        used if it is cheaper than unfolding.
        """
        if self.cost == self.width or not isinstance(other, ConvolutionInputs):
            return super().compute_products(other, dtype)
        a, b = self.values, other.values
        tokens = a.flatten(1, -2).to(dtype)
        pixel_products = compute_token_products(
            tokens, tokens if other is self else b.flatten(1, -2).to(dtype)
        )
        pixel_products = pixel_products.view(*a.shape[1:-1], len(a), *b.shape[1:-1], len(b))
        for axis in range(len(self.kernel_size)):
            pixel_products = self._sum_over_window(pixel_products, axis)
        return pixel_products.view(
            math.prod(pixel_products.shape[: len(self.kernel_size)]), len(a), -1, len(b)
        )

    def _sum_over_window(self, pixels: Tensor, axis: int) -> Tensor:
        """Return out[y, z] = Σ_s pixels[y + s, z + s] over the kernel offsets s along `axis`."""
        axes = (axis, axis + len(self.kernel_size) + 1)
        extent, padding = (self.kernel_size[axis] - 1) * self.dilation[axis], self.padding[axis]
        shape = [n + (2 * padding - extent) * (d in axes) for d, n in enumerate(pixels.shape)]
        out = pixels.new_zeros(shape)
        for shift in range(-padding, extent - padding + 1, self.dilation[axis]):
            source, target, start = pixels, out, max(0, -shift)
            counts = [min(shape[d], pixels.shape[d] - shift) - start for d in axes]
            if min(counts) > 0:
                for d, count in zip(axes, counts, strict=True):
                    source = source.narrow(d, start + shift, count)
                    target = target.narrow(d, start, count)
                target += source
        return out


@dataclass(frozen=True)
class DenseGradient:
    """Per-example gradients stored explicitly.

    Attributes:
        values: [n, k, parameters], with a convolution's input channel varying fastest.
    """

    values: Tensor

    @staticmethod
    def from_parameter_shape(values: Tensor) -> DenseGradient:
        """Flatten the parameter dimensions of per-example gradients.

        Args:
            values: [n, k, *parameter_shape].

        Returns:
            The gradients, with `values` of shape [n, k, parameters].
        """
        ordered = values.movedim(3, -1) if values.ndim > 4 else values
        return DenseGradient(ordered.reshape(*values.shape[:2], -1))

    def to_parameter_shape(self, shape: Sequence[int]) -> Tensor:
        """Invert `from_parameter_shape`.

        Args:
            shape: The parameter's shape.

        Returns:
            The gradients as a tensor [n, k, *shape].
        """
        if len(shape) < 3:
            return self.values.reshape(*self.values.shape[:2], *shape)
        return self.values.unflatten(2, (shape[0], *shape[2:], shape[1])).movedim(-1, 3)

    @property
    def nbytes(self) -> int:
        """The size of the stored gradients in bytes."""
        return self.values.nbytes

    def select(self, rows: slice) -> DenseGradient:
        """Return the gradients of the rows in the slice `rows`, as a view."""
        return DenseGradient(self.values[rows])

    def to_dense(self) -> DenseGradient:
        """Return `self`, which is already dense."""
        return self


@dataclass(frozen=True)
class FactoredGradient:
    """Per-example gradients Σ_t grads[o][i, t] ⊗ inputs[i, t], for row i and output o.

    Attributes:
        grads: For each of the k outputs, the gradient at the layer's output, [n, T, units].
        inputs: The layer's input tokens.
        is_transposed: Whether the parameter is [width, units] and not [units, width].
    """

    grads: Sequence[Tensor]
    inputs: TokenInputs
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The numbers of rows, tokens, outputs and units: (n, T, k, units)."""
        n, tokens, units = self.grads[0].shape
        return n, tokens, len(self.grads), units

    @property
    def nbytes(self) -> int:
        """The size of both factors in bytes."""
        return len(self.grads) * self.grads[0].nbytes + self.inputs.values.nbytes

    def select(self, rows: slice) -> FactoredGradient:
        """Return the gradients of the rows in the slice `rows`, as a view."""
        return FactoredGradient(
            [grad[rows] for grad in self.grads], self.inputs.select(rows), self.is_transposed
        )

    def write_units(self, out: Tensor, units: slice = slice(None)) -> Tensor:
        """Materialize the gradients of a range of the layer's units.

        Args:
            out: The destination, [n, k, selected units, width].
            units: The units to materialize; by default all.

        Returns:
            `out`.
        """
        n, token_count, _, _ = self.shape
        chunk_elements = devices.scale_chunk_size(_CHUNK_ELEMENTS, out.device, 256)
        for rows in iter_slices(n, max(2, chunk_elements // (token_count * self.inputs.width))):
            inputs = self.inputs.select(rows).to_matrix(out.dtype)
            grads = [grad[rows, :, units].to(out.dtype) for grad in self.grads]
            if self.inputs.width < 16:  # too narrow to fill a vector register
                out[rows] = torch.stack([torch.bmm(inputs.mT, grad).mT for grad in grads], 1)
            elif out[0].numel() * token_count < _MIN_BLAS_MULTIPLICATIONS or not out.is_cpu:
                torch.bmm(concatenate_parts(grads, 2).mT, inputs, out=out[rows].flatten(1, 2))
            else:
                for row, grad, row_inputs in zip(
                    out[rows], concatenate_parts(grads, 2), inputs, strict=True
                ):
                    row.flatten(0, 1).copy_(blas.matmul(grad.T.contiguous(), row_inputs))
        return out

    def to_dense(self) -> DenseGradient:
        """Return the product of the factors as a `DenseGradient`."""
        n, _, k, unit_count = self.shape
        if isinstance(self.inputs, EmbeddingInputs):
            grads = torch.stack(list(self.grads), 1)
            token_ids = self.inputs.values[:, None].expand_as(grads)
            values = (
                grads.new_zeros(n, k, self.inputs.embedding_count, unit_count)
                .scatter_add_(2, token_ids, grads)
                .mT
            )
        else:
            values = self.write_units(self.grads[0].new_empty(n, k, unit_count, self.inputs.width))
        return DenseGradient((values.mT if self.is_transposed else values).flatten(2))


type Gradient = DenseGradient | FactoredGradient


def concatenate_parts(parts: Sequence[Tensor], dim: int) -> Tensor:
    """Return `torch.cat(parts, dim)`, without a copy if there is only one part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def find_nonzero_rows(values: Tensor) -> Tensor:
    """Return `values.any(-1)`, computed with reductions that are vectorized for floats."""
    return (values.amax(-1) != 0) | (values.amin(-1) != 0)


def sum_gradients(uses: Sequence[Gradient]) -> Gradient:
    """Sum the gradients from all uses of one parameter.

    Args:
        uses: One gradient for each operation that uses the parameter, on the same rows.

    Returns:
        The sum. It is factored if all terms have the same factored format and the dense form would
        take more than 1.5 times the memory.
    """
    factored = [use for use in uses if isinstance(use, FactoredGradient)]
    formats = {(use.is_transposed, isinstance(use.inputs, EmbeddingInputs)) for use in factored}
    if len(factored) < len(uses) or len(formats) > 1:
        return DenseGradient(reduce(torch.add, (use.to_dense().values for use in uses)))
    total = factored[0]
    if len(uses) > 1:
        parts = [_unfold_patches(use) for use in factored]
        inputs = replace(parts[0], values=concatenate_parts([part.values for part in parts], 1))
        grads = [
            concatenate_parts(output_grads, 1)
            for output_grads in zip(*(use.grads for use in factored), strict=True)
        ]
        total = FactoredGradient(grads, inputs, total.is_transposed)
    total = _drop_zero_gradient_tokens(total)
    dense_bytes = len(total.grads) * total.grads[0][:, 0].nbytes * total.inputs.width
    return total.to_dense() if dense_bytes <= 1.5 * total.nbytes else total


def _unfold_patches(use: FactoredGradient) -> TokenInputs:
    is_convolution = isinstance(use.inputs, ConvolutionInputs)
    return TokenInputs(use.inputs.to_matrix(use.grads[0].dtype)) if is_convolution else use.inputs


def _drop_zero_gradient_tokens(gradient: FactoredGradient) -> FactoredGradient:
    """Drop tokens with zero gradient: padding, and all but one token under CLS pooling."""
    (n, token_count, _, _), inputs = gradient.shape, gradient.inputs
    if token_count == 1 or isinstance(inputs, ConvolutionInputs):
        return gradient
    if find_nonzero_rows(gradient.grads[0][0]).all():  # the first row needs all tokens
        return gradient
    is_nonzero = reduce(torch.logical_or, map(find_nonzero_rows, gradient.grads))
    kept_count = max(int(is_nonzero.sum(1).max()), 1)
    if kept_count == token_count:
        return gradient
    rows = torch.arange(n, device=is_nonzero.device)[:, None]
    kept_indices = is_nonzero.to(torch.uint8).argsort(dim=1, descending=True, stable=True)[
        :, :kept_count
    ]
    inputs = replace(inputs, values=inputs.values[rows, kept_indices])
    return FactoredGradient(
        [grad[rows, kept_indices] for grad in gradient.grads], inputs, gradient.is_transposed
    )
