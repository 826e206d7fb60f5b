"""The per-row gradients of a pretrained model in its LoRA adapters and head, and their kernel.

An adapted layer computes W·x + s·B·A·x. At B = 0 the gradient in A is zero, and a row's gradient in
B is s·Σₜ gₜ·(A·xₜ)ᵀ over its tokens t, where gₜ is the gradient of the layer's output. Rows do not
interact, so one backward pass of a batch's summed scores gives every row's gₜ.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from w2s_torch.data.rows import RawRows, iter_slices
from w2s_torch.models.layers import replace_forward
from w2s_torch.models.network import PretrainedNetwork
from w2s_torch.models.rows import TokenRows, collate_tokens
from w2s_torch.models.text import TextFeatures
from w2s_torch.utils import blas, devices, memory
from w2s_torch.utils.distributed import SINGLE_PROCESS, ProcessGroup
from w2s_torch.utils.progress import track_progress

_ADAPTER_NAME = "default"
_BATCH_ROWS, _BATCH_TOKENS, _BATCH_VALUES = 32, 1024, 2**25
_CALIBRATION_ROWS = 64
_CHECK_TOLERANCE = 1e-3


class AdapterJacobian:
    """Computes each row's gradient in the matrices B and in the head, in that order.

    A batch holds texts of one length, so it has no padding. If a batch does not reproduce the
    gradients of its separate rows, as in a model that reorders them, every row is its own batch.

    Args:
        network: A network with adapters at B = 0, and a linear head with one output. Its layers are
            modified, so it cannot be trained afterwards.

    Attributes:
        parameter_count: The length P of a gradient.
        adapter_parameter_count: The number of its leading entries that belong to the adapters.
    """

    def __init__(self, network: PretrainedNetwork) -> None:
        self.network = network.eval()
        head: Any = network.head.output
        self._head = head
        if isinstance(network.features, TextFeatures):  # sharing would bypass the per-row hooks
            network.features.shares_prefixes = False
        self.adapter_parameter_count = 0
        for name in network.lora_targets:
            layer: Any = network.features.model.get_submodule(name)
            if (up := layer.lora_B[_ADAPTER_NAME].weight).requires_grad:
                start = self.adapter_parameter_count
                self.adapter_parameter_count += up.numel()
                columns = slice(start, self.adapter_parameter_count)
                replace_forward(layer, partial(self._forward_layer, columns=columns))
        head_size = sum(parameter.numel() for parameter in head.parameters())
        self.parameter_count = self.adapter_parameter_count + head_size
        self._gradients = self._anchor = torch.zeros(0)
        self._can_batch: bool | None = None

    @property
    def device(self) -> torch.device:
        """The device of the network."""
        return self._head.weight.device

    def initialize_head(self, rows: RawRows) -> None:
        """Set the head to a seeded random direction, since a zero head has no adapter gradient.

        Its norm gives the adapters' gradients the same total variance as the head's, on up to 64
        of `rows` that are chosen by content and not by position.
        """
        weight, generator = self._head.weight.data, torch.Generator().manual_seed(0)
        weight.copy_(torch.randn(weight.shape, generator=generator) / weight.numel() ** 0.5)
        indices = {digest: index for index, digest in enumerate(rows.digests)}
        sample = [indices[digest] for digest in sorted(indices)[:_CALIBRATION_ROWS]]
        variances = self.compute_gradients(rows.select(sample)).var(0, correction=0)
        adapters, head = map(torch.sum, variances.tensor_split([self.adapter_parameter_count]))
        if adapters > 0 and head > 0:
            weight.mul_((head / adapters).sqrt())

    def compute_gradients(self, rows: RawRows, group: ProcessGroup = SINGLE_PROCESS) -> Tensor:
        """Return the [n, P] gradients of `rows`, which the processes of `group` share."""
        shard = rows.select(group.get_shard(len(rows)))
        gradients = self._head.weight.new_empty(len(shard), self.parameter_count)
        for indices, batch_gradients in self.iter_batches(shard):
            gradients[indices] = batch_gradients
        return group.all_gather_rows(gradients, len(rows))

    def iter_batches(self, rows: RawRows) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the [b] indices and [b, P] gradients of each batch of `rows`, in any order."""
        if not len(rows):
            return
        if self._can_batch is None:
            self._can_batch = self._check_batching()
        prepared = self.network.prepare_rows(rows.inputs)
        is_text = isinstance(prepared, TokenRows)
        lengths = prepared.lengths if isinstance(prepared, TokenRows) else np.ones(len(rows), int)
        batches: list[Tensor] = []
        for length in np.unique(lengths).tolist():
            size = _BATCH_TOKENS // length if is_text else _BATCH_ROWS
            size = min(size, _BATCH_VALUES // self.parameter_count)
            size = max(devices.scale_chunk_size(size, self.device, 4), 1) if self._can_batch else 1
            batches += torch.from_numpy(np.flatnonzero(lengths == length)).split(size)
        for indices in track_progress(batches, "Adapter gradients"):
            yield indices, self._compute_batch(prepared.get_batch(indices), len(indices))

    def _compute_batch(self, batch: Any, row_count: int) -> Tensor:
        network, weight = self.network, self._head.weight.detach()
        with torch.inference_mode(False), torch.enable_grad(), devices.use_full_precision():
            gradients = self._gradients = weight.new_zeros(row_count, self.parameter_count)
            self._anchor = weight.new_zeros((), requires_grad=True)
            features = network.features(batch.to(self.device))
            torch.autograd.grad((features @ weight[0]).sum(), self._anchor)
        if isinstance(network.features, TextFeatures) and not network.features.is_packed:
            gradients = gradients.flip(0)  # it runs rows of equal length in reverse order
        start, end = self.adapter_parameter_count, self.adapter_parameter_count + weight.numel()
        gradients[:, start:end], gradients[:, end:] = features.detach(), 1
        return gradients

    def _forward_layer(self, layer: nn.Module, x: Tensor, *, columns: slice) -> Tensor:
        """Skip the adapter, whose output is zero, and record its gradient in the backward pass."""
        lora: Any = layer
        with torch.no_grad():
            projected = lora.lora_A[_ADAPTER_NAME](x) * lora.scaling[_ADAPTER_NAME]
        output = lora.base_layer(x) + self._anchor  # the only input of the backward pass
        channel_dimension = 1 if isinstance(lora.base_layer, nn.Conv2d) else -1

        def add_row_gradients(output_gradient: Tensor) -> None:
            left, right = (
                part.movedim(channel_dimension, -1).reshape(
                    len(self._gradients), -1, part.shape[channel_dimension]
                )
                for part in (output_gradient, projected)
            )
            self._gradients[:, columns] += (right.mT @ left).flatten(1)

        output.register_hook(add_row_gradients)
        return output

    def _check_batching(self) -> bool:
        """Return whether three different rows have the same gradients together as separately."""
        prepared: Any = self.network.prepare_rows(self.network.create_sample_inputs())
        if isinstance(prepared, TokenRows):
            rows = [np.roll(prepared[0], shift, 1) for shift in range(3)]
        else:
            rows = [prepared[0].roll(shift, 0) * (1 + shift) for shift in range(3)]
        collate: Any = collate_tokens if isinstance(prepared, TokenRows) else prepared.collate
        expected = torch.cat([self._compute_batch(collate([row]), 1) for row in rows])
        try:
            errors = self._compute_batch(collate(rows), len(rows)) - expected
        except RuntimeError:  # a layer's input is not divisible among the rows
            return False
        columns = slice(self.adapter_parameter_count)
        return bool(errors[:, columns].norm() <= _CHECK_TOLERANCE * expected[:, columns].norm())


class AdapterKernel:
    """The inner products of the gradients Φ of n rows, under a memory budget.

    If Φ fits in the budget it is computed once. Otherwise each operation recomputes its blocks.

    Args:
        jacobian: Computes the gradients.
        rows: The n texts or images.
        budget_bytes: The memory for gradients; by default a quarter of the available memory.
        group: The processes that share the rows. Each of them must make the same calls.
    """

    def __init__(
        self,
        jacobian: AdapterJacobian,
        rows: RawRows,
        budget_bytes: float | None = None,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self.jacobian, self.rows, self.group = jacobian, rows, group
        budget_bytes = budget_bytes or memory.get_available_memory(jacobian.device) / 4
        capacity = group.broadcast(int(budget_bytes // (4 * jacobian.parameter_count)))
        block_size = len(rows) if capacity >= len(rows) else max(capacity // 2, 1)
        self._blocks = list(iter_slices(len(rows), block_size))
        self._gradients: Tensor | None = None

    def compute_gram(self) -> Tensor:
        """Return the [n, n] kernel Φ·Φᵀ, in float32."""
        gram = torch.empty(len(self.rows), len(self.rows), device=self.jacobian.device)
        for index, block in enumerate(self._blocks):
            gradients = self._compute_block(block)
            gram[block, block] = blas.compute_gram(gradients)
            for other in self._blocks[index + 1 :]:
                gram[block, other] = blas.matmul(gradients, self._compute_block(other).T)
                gram[other, block] = gram[block, other].T
        return gram

    def compute_cross_gram(self, rows: RawRows) -> Tensor:
        """Return the [n, m] kernel between these rows and m other `rows`."""
        gram = torch.empty(len(self.rows), len(rows), device=self.jacobian.device)
        for block in self._blocks:
            gradients = self._compute_block(block)
            for indices, others in self.jacobian.iter_batches(rows):
                gram[block, indices] = blas.matmul(gradients, others.T)
        return gram

    def compute_weights(self, coefficients: Tensor) -> Tensor:
        """Convert [n, k] dual `coefficients` a to the [P, k] weights Φᵀ·a, on the CPU."""
        weights = torch.zeros(self.jacobian.parameter_count, coefficients.shape[1])
        for block in self._blocks:
            gradients = self._compute_block(block)
            weights += blas.matmul(coefficients[block].to(gradients).T, gradients).T.cpu()
        return weights

    def _compute_block(self, block: slice) -> Tensor:
        if len(self._blocks) > 1:
            return self.jacobian.compute_gradients(self.rows.select(block), self.group)
        if self._gradients is None:
            self._gradients = self.jacobian.compute_gradients(self.rows, self.group)
        return self._gradients
