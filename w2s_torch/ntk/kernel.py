"""The empirical tangent kernel, computed in blocks under a memory budget and self-checked."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from w2s_torch.data.rows import Rows, iter_slices
from w2s_torch.ntk import jacobian, products
from w2s_torch.ntk.jacobian import GradientBackend, GraphChangedError, Jacobian
from w2s_torch.ntk.network import Network, enable_gradients, make_batch_dependence_error
from w2s_torch.ntk.self_check import verify_kernel
from w2s_torch.utils import devices, memory
from w2s_torch.utils.errors import check_choice
from w2s_torch.utils.torch_internals import PrivateAPIError

KERNEL_KINDS = ("traced", "summed", "full")
_MEMORY_HINT = "Use fewer rows, or fit without a kernel: GradientDescent, or form='primal'."


class TangentKernel:
    """The empirical neural tangent kernel of a network.

    With J_o(x) the gradient of output o with respect to the trainable parameters:

    - `traced`: K[i, j] = Σ_o ⟨J_o(x_i), J_o(x_j)⟩
    - `summed`: K[i, j] = ⟨Σ_o J_o(x_i), Σ_o J_o(x_j)⟩
    - `full`: K[i, o, j, p] = ⟨J_o(x_i), J_p(x_j)⟩

    Each result is checked: for random u and v, uᵀKv must equal ⟨∇ uᵀf, ∇ vᵀf⟩, computed by ordinary
    backward passes. After a mismatch, the next slower `GradientBackend` is used.

    Args:
        network: The network f.
        kind: `traced`, `summed` or `full`.
        budget: The bytes for gradients, excluding the kernel matrix; by default a quarter of the
            available memory. If the gradients of all rows exceed it, some are recomputed.

    Attributes:
        retains_gradients: Whether to keep `retained_gradients`. It is false by default.
        retained_gradients: The rows of the last symmetric kernel and their gradients, if those
            formed a single block; otherwise None.

    Raises:
        InputError: `kind` is unknown.
    """

    def __init__(self, network: Network, kind: str = "traced", budget: float | None = None) -> None:
        self.network, self.kind, self.budget_bytes = network, kind, budget
        check_choice("kernel", kind, KERNEL_KINDS)
        outputs = torch.eye(network.output_count).to(network.reference_tensor)
        self.cotangents = outputs.sum(0, keepdim=True) if kind == "summed" else outputs
        self.coupled_outputs = network.output_count if kind == "full" else 1
        self.backend = GradientBackend.LAYERS
        self.slow_parameters: set[str] = set()
        self.retains_gradients = False
        self.retained_gradients: tuple[Rows, products.Block] | None = None

    @property
    def block_budget(self) -> float:
        """The bytes for each of the two gradient blocks that are in memory at the same time."""
        return (
            self.budget_bytes
            or memory.get_available_memory(self.network.reference_tensor.device) / 4
        ) / 2

    def require_memory(self, n: int, m: int, bytes_per_entry: int) -> None:
        """Check that a kernel matrix fits in memory.

        Args:
            n: The number of rows on the left side.
            m: The number of rows on the right side.
            bytes_per_entry: The memory needed per entry, including any working copies.

        Raises:
            InputError: The matrix does not fit.
        """
        byte_count = n * m * self.coupled_outputs**2 * bytes_per_entry
        description = f"The {self.kind} kernel of {n:,} × {m:,} rows"
        memory.require_memory(
            byte_count, description, _MEMORY_HINT, self.network.reference_tensor.device
        )

    def __call__(self, x: Rows, x2: Rows | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """Compute K(x, x2).

        Args:
            x: n input rows.
            x2: m input rows; by default `x`.
            dtype: The type of the inner products; by default the network's.

        Returns:
            The kernel [n, m], or [n, outputs, m, outputs] if `kind` is `full`.

        Raises:
            InputError: The kernel does not fit in memory or is not finite, or the network's output
                for a row is random or depends on other rows.
        """
        dtype = dtype or self.network.reference_tensor.dtype
        n, m = len(x), len(x if x2 is None else x2)
        self.require_memory(n, m, dtype.itemsize)
        with enable_gradients():
            like = self.network.reference_tensor.new_empty(0, dtype=dtype)
            out = jacobian.allocate_zeros((n, self.coupled_outputs, m, self.coupled_outputs), like)
            while not self._try_compute(out, x, x2):
                if self.backend == GradientBackend.LOOP:
                    raise make_batch_dependence_error()
                self.backend = GradientBackend(self.backend + 1)
                out.zero_()
        return out if self.kind == "full" else out[:, 0, :, 0]

    def _try_compute(self, out: Tensor, x: Rows, x2: Rows | None) -> bool:
        """Compute the kernel into `out` with the current backend; return whether it is valid."""
        self.retained_gradients = None
        with suppress(GraphChangedError, PrivateAPIError):
            left = Jacobian(self.network, self.cotangents, x, self.backend)
            right = (
                left if x2 is None else Jacobian(self.network, self.cotangents, x2, self.backend)
            )
            self.slow_parameters = left.slow_parameters | right.slow_parameters
            budget = self.block_budget
            bias_names = dict(left.bias_names.items() & right.bias_names.items())
            for rows, columns, a, b in _iter_block_pairs(left, right, x, x2, budget):
                products.accumulate_kernel(out[rows, :, columns], a, b, bias_names, budget)
                if self.retains_gradients and a is b and rows == slice(0, len(x)):
                    self.retained_gradients = x, a
                del a, b
            if x2 is None:
                _symmetrize(out.flatten(0, 1).flatten(1))
            sides = [x] if x2 is None else [x, x2]
            chunk_size = min(
                side.get_chunk_size(budget, max(map(len, sides))) for side in (left, right)
            )
            return verify_kernel(out, self.network, self.cotangents, sides, chunk_size)
        return False


def _iter_block_pairs(
    left: Jacobian, right: Jacobian, x: Rows, x2: Rows | None, budget: float
) -> Iterator[tuple[slice, slice, products.Block, products.Block]]:
    """Yield the pairs of gradient blocks that cover the kernel, or its upper triangle."""
    for rows, row_block in left.iter_blocks(x, 0, budget):
        if x2 is None:
            yield rows, rows, row_block, row_block
        column_blocks = (
            right.iter_blocks(x, rows.stop, budget)
            if x2 is None
            else right.iter_blocks(x2, 0, budget)
        )
        for columns, column_block in column_blocks:
            yield rows, columns, row_block, column_block
            del column_block
        del row_block


def _symmetrize(matrix: Tensor) -> None:
    """Copy the upper triangle onto the lower one."""
    for rows in iter_slices(len(matrix), devices.scale_chunk_size(512, matrix.device)):
        upper = matrix[rows, rows].triu()
        matrix[rows, rows] = upper + upper.triu(1).T
        matrix[rows.stop :, rows] = matrix[rows, rows.stop :].T
