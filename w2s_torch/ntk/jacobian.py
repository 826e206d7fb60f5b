"""Per-example gradients of a network in blocks of rows, by the fastest exact backend."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from w2s_torch.data.rows import Batch, Rows, iter_slices
from w2s_torch.ntk.dispatch_modes import use_fast_matmul
from w2s_torch.ntk.gradients import DenseGradient, FactoredGradient, Gradient
from w2s_torch.ntk.graph import AutogradGraph
from w2s_torch.ntk.network import Network, map_batch, take_first_rows
from w2s_torch.utils import devices
from w2s_torch.utils.progress import track_progress

_SAMPLE_ROW_COUNT = 3
_CHUNK_BYTES = 2**24  # the minimum size of the activations of one pass


class GradientBackend(IntEnum):
    """The algorithms that compute per-example gradients, fastest first."""

    LAYERS = 0
    """From the inputs and output gradients of the operations that use the parameter."""
    VMAP = 1
    """`vmap(grad)`."""
    LOOP = 2
    """One backward pass for each row."""


class Jacobian:
    """The per-example gradients of `network(x) @ cotangents.T`.

    A forward pass on three sample rows determines which parameters `GradientBackend.LAYERS`
    supports. The others are `slow_parameters`, and use `vmap` or a loop.

    Args:
        network: The network to differentiate.
        cotangents: [k, outputs].
        sample: Rows with the shape of those that will be differentiated.
        backend: The fastest backend to try.

    Attributes:
        bias_names: The result of `AutogradGraph.find_bias_names`.
    """

    def __init__(
        self, network: Network, cotangents: Tensor, sample: Rows, backend: GradientBackend
    ) -> None:
        self.network, self.cotangents, self.backend = network, cotangents, backend
        self.slow_parameters = set(network.parameters)
        self.bias_names: dict[str, str] = {}
        self._activations_per_row: float = network.activation_count
        if backend == GradientBackend.LAYERS:
            outputs = network(take_first_rows(sample, _SAMPLE_ROW_COUNT))
            graph = AutogradGraph(outputs, network.parameters)
            self._signature, self.bias_names = graph.signature, graph.find_bias_names()
            self._activations_per_row = graph.activation_count / _SAMPLE_ROW_COUNT
            noise = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0))
            self._layouts = graph.infer_layouts(noise.to(outputs))
            self.slow_parameters = graph.unsupported_parameters.union(
                *(
                    use.parameter_names
                    for use, layout in zip(graph.uses, self._layouts, strict=True)
                    if not layout
                )
            )

    def get_chunk_size(self, budget: float, row_count: int) -> int:
        """Choose the number of rows per pass, large enough to amortize reading the weights.

        Args:
            budget: The bytes for one block. A pass uses at most a quarter, or else a single row.
                A pass over all rows is itself the block, and may use the whole budget.
            row_count: The number of rows, which are divided into passes of equal size.

        Returns:
            A row count of at least 1.
        """
        network, k = self.network, len(self.cotangents)
        itemsize, device = network.reference_tensor.itemsize, network.reference_tensor.device
        slow_size = 2 * k * sum(network.parameters[name].numel() for name in self.slow_parameters)
        row_bytes = (self._activations_per_row * (1 + k / 4) + slow_size + 1) * itemsize
        max_block_bytes = row_count * (self._activations_per_row * (1 + k) + slow_size) * itemsize
        target_bytes = max(
            devices.scale_chunk_size(_CHUNK_BYTES, device, 512),
            2 * k**0.5 * network.parameter_count * itemsize,
            4 * row_bytes,
        )
        if max_block_bytes <= budget and row_count * row_bytes <= target_bytes:
            return max(row_count, 1)
        return balance_chunk_size(row_count, int(min(budget / 4, target_bytes) / row_bytes))

    def iter_blocks(self, rows: Rows, start: int, budget: float) -> Iterator[tuple[slice, dict]]:
        """Compute the gradients of consecutive blocks of rows.

        Args:
            rows: The input rows.
            start: The index of the first row to differentiate.
            budget: The approximate size of a block in bytes.

        Yields:
            The slice of `rows` that a block covers, and its gradients by parameter name.

        Raises:
            GraphChangedError: The control flow on a chunk differs from that on the sample rows.
        """
        chunk_size = self.get_chunk_size(budget, len(rows) - start)
        block: dict[str, Gradient] = {}
        capacity = 0
        for chunk in track_progress(
            list(iter_slices(slice(start, len(rows)), chunk_size)), "Gradients"
        ):
            gradients = self.compute_chunk(Rows(rows[chunk]))
            row_bytes = sum(part.nbytes for part in gradients.values()) / (chunk.stop - chunk.start)
            max_rows = max(chunk_size, int(budget / (row_bytes + 1)) // chunk_size * chunk_size)
            if block and (chunk.stop - start > capacity or capacity > 1.5 * max_rows):
                filled = slice(0, chunk.start - start)  # full, or the bytes per row rose
                yield slice(start, chunk.start), {n: g.select(filled) for n, g in block.items()}
                block = {}
            if not block:
                block, start = gradients, chunk.start
                capacity = min(max_rows, len(rows) - start)
                continue
            destination = slice(chunk.start - start, chunk.stop - start)
            for name, part in gradients.items():
                block[name] = write_chunk(block[name], part, destination, capacity)
        if start < len(rows):
            yield slice(start, len(rows)), block

    def compute_chunk(self, rows: Rows) -> dict[str, Gradient]:
        """Compute the gradients of `rows` in one pass.

        Args:
            rows: A chunk whose activations fit in memory.

        Returns:
            The gradients by parameter name. A parameter that is absent has a zero gradient.

        Raises:
            GraphChangedError: The control flow on `rows` differs from that on the sample rows.
        """
        gradients: dict[str, Gradient] = {}
        if len(self.slow_parameters) < len(self.network.parameters):
            gradients = self._compute_from_graph(rows)
        if self.slow_parameters:
            gradients |= self._compute_slow_gradients(rows[:])
        return gradients

    def _compute_from_graph(self, rows: Rows) -> dict[str, Gradient]:
        # A single row is duplicated: broadcasting over rows is undetectable in a batch of one.
        with use_fast_matmul(self.cotangents.device):
            outputs = self.network(take_first_rows(rows, max(len(rows), 2)))
        graph = AutogradGraph(outputs, self.network.parameters)
        if graph.signature != self._signature:
            raise GraphChangedError
        gradients = graph.compute_gradients(self.cotangents, self._layouts, self.slow_parameters)
        if len(rows) == 1:
            return {name: part.select(slice(1)) for name, part in gradients.items()}
        return gradients

    def _compute_slow_gradients(self, batch: Batch) -> dict[str, Gradient]:
        parameters: dict[str, Tensor] = {
            name: p for name, p in self.network.parameters.items() if name in self.slow_parameters
        }
        if self.backend < GradientBackend.LOOP:
            try:
                return {
                    name: DenseGradient.from_parameter_shape(part)
                    for name, part in self._compute_with_vmap(parameters, batch).items()
                }
            except RuntimeError:  # recurrent layers, and control flow that depends on the data
                self.backend = GradientBackend.LOOP
        return {
            name: DenseGradient.from_parameter_shape(part)
            for name, part in self._compute_with_loop(parameters, batch).items()
        }

    def _compute_with_vmap(
        self, slow_parameters: dict[str, Tensor], batch: Batch
    ) -> dict[str, Tensor]:
        def compute_outputs(parameters: dict[str, Tensor], row: Batch) -> Tensor:
            return (
                self.cotangents
                @ self.network(map_batch(row, lambda part: part[None]), parameters)[0]
            )

        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            detached = {name: parameter.detach() for name, parameter in slow_parameters.items()}
            return torch.vmap(torch.func.jacrev(compute_outputs), (None, 0))(detached, batch)

    def _compute_with_loop(self, parameters: dict[str, Tensor], batch: Batch) -> dict[str, Tensor]:
        rows, k = Rows(batch), len(self.cotangents)
        gradients = {name: p.new_zeros(len(rows), k, *p.shape) for name, p in parameters.items()}
        for row in range(len(rows)):
            outputs = self.cotangents @ self.network(rows[row : row + 1])[0]
            for index, output in enumerate(outputs):
                grads = torch.autograd.grad(
                    output, list(parameters.values()), retain_graph=True, materialize_grads=True
                )
                for destination, grad in zip(gradients.values(), grads, strict=True):
                    destination[row, index] = grad.to_dense()
        return gradients


class GraphChangedError(Exception):
    """The autograd graph of a chunk differs from the graph of the sample rows."""


def balance_chunk_size(count: int, max_size: int) -> int:
    """Return the smallest chunk size, at least 1, that needs no more chunks than `max_size`."""
    return math.ceil(count / math.ceil(count / max(max_size, 1))) if count else 1


def write_chunk(block: Gradient, chunk: Gradient, rows: slice, capacity: int) -> Gradient:
    """Copy the gradients of a chunk into a block, and grow the block if necessary.

    Args:
        block: The gradients so far. Its rows before `rows.start` are preserved.
        chunk: The gradients to copy.
        rows: The destination of `chunk` in the block.
        capacity: The number of rows to allocate.

    Returns:
        The updated block, which may share memory with `block`.
    """
    if not (isinstance(block, FactoredGradient) and isinstance(chunk, FactoredGradient)):
        return DenseGradient(
            _write_rows(block.to_dense().values, chunk.to_dense().values, rows, capacity)
        )
    values = _write_rows(block.inputs.values, chunk.inputs.values, rows, capacity)
    grads = [
        _write_rows(*pair, rows, capacity) for pair in zip(block.grads, chunk.grads, strict=True)
    ]
    return FactoredGradient(grads, replace(block.inputs, values=values), block.is_transposed)


def _write_rows(buffer: Tensor, chunk_values: Tensor, rows: slice, capacity: int) -> Tensor:
    """Write `chunk_values` to `buffer[rows]`, zero-padding the token axis to the longer one."""
    if len(buffer) < capacity or buffer.shape[1] < chunk_values.shape[1]:
        existing_rows = buffer[: rows.start]
        buffer = allocate_zeros(
            (capacity, max(buffer.shape[1], chunk_values.shape[1]), *chunk_values.shape[2:]),
            chunk_values,
        )
        buffer[: rows.start, : existing_rows.shape[1]] = existing_rows
    buffer[rows, : chunk_values.shape[1]] = chunk_values
    return buffer


def allocate_empty(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Allocate a tensor as `allocate_zeros` does, with arbitrary values."""
    if like.is_cpu:
        return torch.from_numpy(np.empty(shape, like.numpy().dtype))
    return like.new_empty(shape)


def allocate_zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Allocate a tensor of zeros.

    On a CPU, NumPy allocates it: NumPy requests huge pages from Linux, which makes the first write
    several times faster.

    Args:
        shape: The shape of the result.
        like: A tensor with the dtype and device of the result.

    Returns:
        The zeros.
    """
    if like.is_cpu:
        return torch.from_numpy(np.zeros(shape, like.numpy().dtype))
    return like.new_zeros(shape)
