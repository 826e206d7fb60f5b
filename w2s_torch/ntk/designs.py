"""Designs for a network and its linearization, whose weights are displacements from θ₀."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from w2s_torch.data.rows import Batch, Index, Rows
from w2s_torch.ntk.dispatch_modes import FusedTangentMode, use_fast_matmul
from w2s_torch.ntk.network import (
    JVPRoute,
    Network,
    enable_gradients,
    flatten_tensors,
    take_first_rows,
)
from w2s_torch.solvers import Design
from w2s_torch.solvers.design import VjpFunction
from w2s_torch.utils.distributed import SINGLE_PROCESS, ProcessGroup


@contextmanager
def _enable_higher_order_gradients() -> Iterator[None]:
    """Enable gradients and select math attention; fused kernels only support one backward pass."""
    with enable_gradients(), sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.script")  # raised by forward_ad's setup
        yield


class _NetworkDesignBase(Design):
    def __init__(self, network: Network, rows: Rows, group: ProcessGroup) -> None:
        self.group = group
        self.network, self.rows, self.batch_size = network, rows, network.batch_size
        self.dtype, self.device = network.reference_tensor.dtype, network.reference_tensor.device

    def __len__(self) -> int:
        return len(self.rows)

    def _compute_flat_vjp(self, outputs: Tensor, cotangent: Tensor) -> Tensor:
        with use_fast_matmul(self.device):
            return flatten_tensors(self.network.compute_vjp(outputs, cotangent))


class JacobianDesign(_NetworkDesignBase):
    """The design whose features are the rows of a network's Jacobian J(x), [outputs, parameters].

    - Without `cotangents`, the scores are J(x)·w, for weights w [1, 1, parameters].
    - With `cotangents` C, score c is Σ_s C[s]·J(x)·w[c, s], for weights w [k, r, parameters].

    J·w is computed by forward-mode differentiation. If that fails on a sample batch, or disagrees
    with the backward pass, the next slower `JVPRoute` is used.

    Args:
        network: The network to linearize at its current parameters.
        rows: The n input rows.
        cotangents: C, [r, outputs], or None.
        group: The processes that share the rows.
    """

    def __init__(
        self,
        network: Network,
        rows: Rows,
        cotangents: Tensor | None = None,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        super().__init__(network, rows, group)
        self.cotangents = cotangents
        if network.jvp_route is None:
            network.jvp_route = self._select_jvp_route(take_first_rows(rows, 2))

    def zeros(self, outputs: int) -> Tensor:
        """Return zero weights for `outputs` score columns, shaped as the class describes."""
        leading_shape = (1, 1) if self.cotangents is None else (outputs, len(self.cotangents))
        return self.network.reference_tensor.new_zeros(*leading_shape, self.network.parameter_count)

    def evaluate(self, weights: Tensor, rows: Index) -> tuple[Tensor, VjpFunction]:
        """Compute the scores of a batch by Jacobian-vector products.

        Args:
            weights: [1, 1, parameters] or [k, r, parameters].
            rows: The indices of the batch.

        Returns:
            The scores [batch, k], and a function that maps a residual [batch, k] to the gradient
            with respect to `weights`.
        """
        return self.evaluate_batch(weights, self.rows[rows])

    def evaluate_batch(self, weights: Tensor, batch: Batch) -> tuple[Tensor, VjpFunction]:
        """Run `evaluate` on inputs that have already been read."""
        directions = weights.to(self.network.reference_tensor).flatten(0, 1)
        if self.network.jvp_route == JVPRoute.LOOP:
            outputs, jvps = self._compute_jvps_by_loop(batch, directions)
        else:
            jvps, forward_mode = [], self.network.jvp_route == JVPRoute.FORWARD_MODE
            for direction in directions:
                outputs, jvp = self._compute_jvp(batch, direction, forward_mode)
                jvps.append(jvp)
        scores = jvps[0]
        if self.cotangents is not None:
            stacked_jvps = torch.stack(jvps, 1).unflatten(1, weights.shape[:2])
            scores = (stacked_jvps * self.cotangents).sum((2, 3))
        return scores, lambda residual: self._compute_weight_gradient(outputs, residual)

    def backward(self, residual: Tensor) -> Tensor:
        """Compute Jᵀ·residual over all rows and processes, without a forward-mode pass.

        Args:
            residual: The gradient with respect to the scores, [n, k].

        Returns:
            The gradient with respect to the weights, in their shape.
        """
        gradient = self.zeros(residual.shape[1])
        for rows in self.iter_local_slices():
            with enable_gradients(), use_fast_matmul(self.device):
                outputs = self.network(self.rows[rows])
            gradient += self._compute_weight_gradient(outputs, residual[rows])
        return self.group.all_reduce_sum(gradient)

    def _compute_weight_gradient(self, outputs: Tensor, residual: Tensor) -> Tensor:
        residual = residual.to(outputs)
        if self.cotangents is None:
            return self._compute_flat_vjp(outputs, residual)[None, None]
        vjps = [
            self._compute_flat_vjp(outputs, column[:, None] * cotangent)
            for column in residual.T
            for cotangent in self.cotangents
        ]
        return torch.stack(vjps).unflatten(0, (-1, len(self.cotangents)))

    def _compute_jvp(
        self, batch: Batch, direction: Tensor, forward_mode: bool
    ) -> tuple[Tensor, Tensor]:
        """Return f(x), with its autograd graph, and J(x)·direction."""
        network, tangents = self.network, self.network.split_parameters(direction)
        with _enable_higher_order_gradients(), use_fast_matmul(self.device):
            if forward_mode:
                with forward_ad.dual_level(), FusedTangentMode():
                    named_parameters = network.parameters.items()
                    duals = {
                        name: forward_ad.make_dual(p, tangents[name])
                        for name, p in named_parameters
                    }
                    outputs, jvp = forward_ad.unpack_dual(network(batch, duals))
                return outputs, torch.zeros_like(outputs) if jvp is None else jvp.detach()
            outputs = network(batch)
            cotangent = torch.zeros_like(outputs, requires_grad=True)
            grads = network.compute_vjp(outputs, cotangent, create_graph=True)
            inner_product = flatten_tensors(grads) @ direction
            return outputs, torch.autograd.grad(inner_product, cotangent, retain_graph=True)[0]

    def _compute_jvps_by_loop(
        self, batch: Batch, directions: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """Return f(x), with its autograd graph, and J(x)·v for each row v of `directions`."""
        rows, cotangents = Rows(batch), torch.eye(self.network.output_count).to(directions)
        jvps = directions.new_empty(len(directions), len(rows), len(cotangents))
        with enable_gradients():
            for row in range(len(rows)):
                outputs = self.network(rows[row : row + 1])
                for index, cotangent in enumerate(cotangents):
                    jvps[:, row, index] = directions @ self._compute_flat_vjp(
                        outputs, cotangent[None]
                    )
            return self.network(batch), list(jvps)

    def _select_jvp_route(self, batch: Batch) -> JVPRoute:
        """Return the first route for which ⟨u, J·v⟩ = |v|², where v = Jᵀu."""
        with enable_gradients():
            outputs = self.network(batch)
        u = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0)).to(outputs)
        v = self._compute_flat_vjp(outputs, u)
        for route in (JVPRoute.FORWARD_MODE, JVPRoute.DOUBLE_BACKWARD):
            with suppress(RuntimeError):
                actual = (self._compute_jvp(batch, v, route == JVPRoute.FORWARD_MODE)[1] * u).sum()
                if (actual - v.square().sum()).abs() <= 3 * torch.finfo(
                    v.dtype
                ).eps ** 0.5 * actual:
                    return route
        return JVPRoute.LOOP


class NetworkDesign(_NetworkDesignBase):
    """The nonlinear design with scores f(x; θ₀ + w), for weights w [parameters].

    Evaluating it sets the network's parameters to θ₀ + w in place.

    Args:
        network: The network to train. Its current parameters are θ₀.
        rows: The n input rows.
        group: The processes that share the rows.
    """

    linear = False

    def __init__(self, network: Network, rows: Rows, group: ProcessGroup = SINGLE_PROCESS) -> None:
        super().__init__(network, rows, group)
        self.initial_weights = network.flatten_parameters()

    def zeros(self, outputs: int) -> Tensor:
        """Return the zero displacement, [parameters]. It does not depend on `outputs`."""
        return torch.zeros_like(self.initial_weights)

    def evaluate(self, weights: Tensor, rows: Index) -> tuple[Tensor, VjpFunction]:
        """Compute the network's outputs on a batch at θ₀ + `weights`.

        Args:
            weights: The displacement from θ₀, [parameters].
            rows: The indices of the batch.

        Returns:
            The detached scores [batch, k], and a function that maps a residual [batch, k] to the
            gradient [parameters].
        """
        self.network.load_parameters(self.initial_weights + weights.to(self.initial_weights))
        with enable_gradients(), use_fast_matmul(self.device):
            outputs = self.network(self.rows[rows])
        return outputs.detach(), lambda residual: self._compute_flat_vjp(outputs, residual)
