"""The linearized network."""

import math
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from w2s_torch.data.rows import Batch, Rows, iter_slices
from w2s_torch.data.targets import Targets
from w2s_torch.learners.network_head import NetworkHead
from w2s_torch.learners.ntk_pretrained import PretrainedTangentHead, check_linearizable
from w2s_torch.models import Pretrained
from w2s_torch.models.architectures import Architecture
from w2s_torch.ntk.designs import JacobianDesign
from w2s_torch.ntk.kernel import KERNEL_KINDS, TangentKernel
from w2s_torch.ntk.network import Network, copy_module, enable_gradients
from w2s_torch.ntk.prefix import cache_frozen_prefix
from w2s_torch.ntk.primal import compute_primal_weights
from w2s_torch.ntk.scoring import compute_scores_from_gradients
from w2s_torch.ntk.sketch import compute_count_sketch
from w2s_torch.solvers import (
    Design,
    FeatureDesign,
    GradientDescent,
    KernelDesign,
    MinNorm,
    Solution,
    Solver,
)
from w2s_torch.utils import blas, devices, memory
from w2s_torch.utils.distributed import ProcessGroup
from w2s_torch.utils.errors import InputError, check_choice, check_count

_SOLVER_COPIES = 5  # float64 matrices of a kernel's size that a solver holds at once
_CONVERSION_BYTES = 24  # per primal weight: two float64 buffers and the result
_ROWS_PREFIX = "rows."


class NTKHead(NetworkHead):
    """A linear model on the gradients of `module` in the parameters that require grad.

    Args:
        module: An `nn.Module`, copied as it is now, or an `Architecture` such as `MLP()`. A
            `Pretrained` model with `lora` takes texts or images, and is linearized in its adapters
            and a random head with one output; of the settings below it takes `bias` and
            `budget_gb`.
        kernel: `full` is the linearized network itself, J(x)·w, and needs one output for each of
            the task's. `traced` and `summed` give every class the same kernel, divided by the
            number of the module's outputs, which may be any. The default is `full` for
            `GradientDescent` where the outputs allow it, and otherwise `traced`.
        form: `dual` solves with the kernel matrix, and `primal` by passes through the network.
            The default is `primal` for `GradientDescent`, and otherwise `dual`.
        bias: Fit an unpenalized intercept. By default one is fitted if the module trains a bias,
            except under `GradientDescent`, which trains the module's own.
        offset: Keep the initial output: the scores are f(x; θ₀) + J(x)·w, in the fit and after.
        projection: Approximate the kernel with this many random features.
        budget_gb: Memory for per-example gradients. The default is a quarter of the total.
        save_rows: Keep the training rows and the dual coefficients of a dual fit, which `save`
            then writes. By default they are converted to primal weights, and no row is stored.

    Raises:
        InputError: A setting is invalid, or does not apply to the form or kernel.
    """

    stored_name = "NTKHead"

    def __new__(cls, module: Any = None, *_: Any, **__: Any) -> Self:
        """Select the subclass for a `Pretrained` model."""
        is_pretrained = cls is NTKHead and isinstance(module, Pretrained)
        head_class: Any = _PretrainedNTKHead if is_pretrained else cls
        return super().__new__(head_class)

    def __init__(
        self,
        module: nn.Module | Architecture | Pretrained,
        solver: Solver,
        kernel: str | None = None,
        form: str | None = None,
        bias: bool | None = None,
        offset: bool = False,
        projection: int | None = None,
        budget_gb: float | None = None,
        save_rows: bool = False,
    ) -> None:
        if isinstance(solver, GradientDescent):  # finetuning does not center either
            solver = replace(solver, centre=False)
        super().__init__(module, solver, bool(bias))  # type: ignore[arg-type]
        check_choice("kernel", kernel or KERNEL_KINDS[0], KERNEL_KINDS)
        check_choice("form", form or "dual", ["dual", "primal"])
        check_count("projection", 1 if projection is None else projection)
        if projection and (kernel == "full" or form):
            raise InputError("projection needs the traced or summed kernel, and takes no form.")
        if budget_gb is not None and not budget_gb > 0:
            raise InputError(f"budget_gb={budget_gb} must be positive.")
        self.kind, self.form, self.requested_bias, self.offset = kernel, form, bias, offset
        self.projection, self.budget_gb = projection, budget_gb
        check_choice("save_rows", save_rows, (True, False))
        self.save_rows = save_rows
        if isinstance(module, Pretrained):
            check_linearizable(module, self.get_settings())
            self.has_bias = bias is not False
        if save_rows and self._get_form() != "dual":
            raise InputError(
                f"save_rows=True needs the dual form (got {self._get_form()}). Unset it."
            )
        # During a fit: the kernel, the rows, the cached rows and, if dual, the uncentered matrix.
        self._training_data: tuple[Any, ...] = ()

    def get_settings(self) -> dict[str, Any]:
        """Return the constructor's arguments. A user's own `module` is given as None."""
        kernel = {"kernel": self.kind, "form": self.form, "projection": self.projection}
        rest = {"bias": self.requested_bias, "offset": self.offset, "budget_gb": self.budget_gb}
        return {**super().get_settings(), **kernel, **rest, "save_rows": self.save_rows}

    def kernel(self, x: Any, x2: Any = None, kind: str = "traced") -> Tensor:
        """Compute the exact kernel between two sets of rows, at the initial weights.

        With J_o the gradient of output o, `traced` is [n, m], Σ_o ⟨J_o(x_i), J_o(x2_j)⟩; `summed`
        is [n, m], the kernel of the sum of the outputs; `full` is [n, outputs, m, outputs].

        Args:
            x: n inputs.
            x2: m inputs; None uses `x`.
            kind: "traced", "summed" or "full".

        Returns:
            The kernel, on the device of `x`.

        Raises:
            InputError: A side has no rows, the network is not built, or memory is insufficient.
        """
        sides = [Rows(x)] if x2 is None else [Rows(x), Rows(x2)]
        if not all(map(len, sides)):
            raise InputError("A kernel needs at least one row on each side.")
        module = (
            (self._cache.get("module") or self._restore_module())
            if self.fitted
            else self._initial_module
        )
        if isinstance(module, Architecture):
            raise InputError("This head builds its network when it is fitted. Call fit first.")
        if next(module.parameters()).device != self.device:
            module = copy_module(module)  # the original may be in use where it is
        with self._use_full_precision():
            with enable_gradients():
                network = Network(module.to(self.device), sides[0])
            self._build_kernel(network, kind).require_memory(
                len(sides[0]), len(sides[-1]), network.reference_tensor.itemsize
            )
            network = cache_frozen_prefix(network, sides[0])
            first, *second = map(network.prepare_rows, sides)
            kernel = self._build_kernel(network, kind)(first, second[0] if second else None)
        return kernel.to(sides[0].device)

    def _build_kernel(self, network: Network, kind: str) -> TangentKernel:
        return TangentKernel(network, kind, self.budget_gb and self.budget_gb * 1e9)

    def _choose_kernel_kind(self, outputs: int, required_outputs: int) -> str:
        matching = outputs == required_outputs or (outputs, required_outputs) == (2, 1)
        is_linearization = self.is_gradient_trained and matching and not self.projection
        return self.kind or ("full" if is_linearization else "traced")

    def _match_outputs(self, network: Network, outputs: int) -> Network:
        if network.output_count > 1 and (
            self.offset or self._choose_kernel_kind(network.output_count, outputs) == "full"
        ):
            return super()._match_outputs(network, outputs)
        return network

    def _resolve_kernel_kind(self, network: Network, outputs: int) -> str:
        """With one output the three kernels are one, and every class shares it."""
        return (
            "traced"
            if network.output_count == 1
            else self._choose_kernel_kind(network.output_count, outputs)
        )

    def _compute_gram(self, tangent_kernel: TangentKernel, rows: Rows, are_vectors: bool) -> Tensor:
        """Return the kernel, in float64 if that is cheap or float32 is too imprecise.

        It is too imprecise for a solver whose penalty may be negligible, or for nearly equal rows.
        """
        if devices.get_float64_device(self.device) != self.device:
            return tangent_kernel(rows)
        may_be_unregularized = (
            isinstance(self.solver, MinNorm) or getattr(self.solver, "alpha", None) is not None
        )
        if not (may_be_unregularized or are_vectors):
            gram = tangent_kernel(rows)
            blocks = gram.view(
                len(rows), tangent_kernel.coupled_outputs, len(rows), tangent_kernel.coupled_outputs
            )
            self_products = blocks.diagonal(dim1=1, dim2=3)
            if (
                gram.dtype == torch.float64
                or self_products.mean() < 0.999 * self_products.diagonal().mean()
            ):
                return gram
        return tangent_kernel(rows, dtype=torch.float64)

    def _build_design(
        self, rows: Rows, targets: Targets, group: ProcessGroup
    ) -> tuple[Design, Targets]:
        k = targets.outputs
        uses_shared_output = self.kind is None and not (self.is_gradient_trained or self.offset)
        network = self._match_outputs(self._build_network(rows, 1 if uses_shared_output else k), k)
        kind, is_dual = self._resolve_kernel_kind(network, k), self._get_form() == "dual"
        if is_dual:
            tangent_kernel = self._build_kernel(network, kind)
            tangent_kernel.require_memory(len(rows), len(rows), 8 * _SOLVER_COPIES)
            if not self.save_rows:
                set_count = 1 if kind == "full" else k * len(tangent_kernel.cotangents)
                hint = "Use kernel='summed' or projection=, or set save_rows=True."
                size = _CONVERSION_BYTES * set_count * network.parameter_count
                memory.require_memory(
                    size, f"{set_count:,} sets of primal weights", hint, self.device
                )
        trains_bias = (
            any(name.endswith("bias") for name in network.parameters)
            and not self.is_gradient_trained
        )
        self.has_bias = trains_bias if self.requested_bias is None else self.requested_bias

        network = cache_frozen_prefix(network, rows)
        prepared, tangent_kernel = network.prepare_rows(rows), self._build_kernel(network, kind)
        self._training_data = (tangent_kernel, rows, prepared)
        if self.offset:
            targets = replace(targets, offset=network.compute_outputs(prepared).expand(-1, k).cpu())
        if self.projection:
            return FeatureDesign(
                self._compute_sketch(tangent_kernel, prepared), self.device, group
            ), targets
        if is_dual:
            # The conversion to primal weights reuses the gradients, if the solver leaves room.
            solver_bytes = 8 * _SOLVER_COPIES * (len(rows) * tangent_kernel.coupled_outputs) ** 2
            tangent_kernel.retains_gradients = not self.save_rows and (
                solver_bytes < memory.get_available_memory(self.device) / 4
            )
            gram = self._compute_gram(
                tangent_kernel, prepared, len(rows.shape) == 2 and rows.dtype.is_floating_point
            )
            self._kernel_dtype = gram.dtype
            dual_design = KernelDesign(gram.mul_(_get_kernel_scale(tangent_kernel)), group=group)
            self._training_data += (dual_design.matrix,)
            return dual_design, targets
        design = JacobianDesign(network, prepared, _get_shared_cotangents(tangent_kernel), group)
        copies = 1 if design.cotangents is None else k * len(design.cotangents)
        size = 4 * copies * network.parameter_count * network.reference_tensor.itemsize
        hint = "Use kernel='full', or form='dual'."
        memory.require_memory(size, f"{copies:,} sets of weights", hint, self.device)
        return design, targets

    def _end_fit(self) -> None:
        super()._end_fit()
        self._training_data = ()

    def _get_form(self) -> str:
        default = "primal" if self.is_gradient_trained else "dual"
        return "projected" if self.projection else self.form or default

    def _compute_sketch(self, tangent_kernel: TangentKernel, rows: Rows) -> Tensor:
        assert self.projection
        return compute_count_sketch(tangent_kernel, rows, self.projection).mul_(
            math.sqrt(_get_kernel_scale(tangent_kernel))
        )

    def _extract_state(self, solution: Solution, design: Design) -> dict[str, Tensor]:
        tangent_kernel, rows, prepared, *gram = self._training_data
        network, weights = tangent_kernel.network, solution.weights
        self._cache |= {"network": network, "key": (self.device, rows.shape[1:])}
        self.report |= {
            "kernel": tangent_kernel.kind,
            "form": self._get_form(),
            "outputs": network.output_count,
        }
        self.report["parameters"] = network.parameter_count
        state = {**self._extract_network_state(), "bias": solution.bias.double().cpu()}
        if not isinstance(design, KernelDesign):
            return {**state, "weights": weights.cpu()}
        self.report["slow_parameters"] = sorted(tangent_kernel.slow_parameters)
        if not self.save_rows:
            coefficients = weights.reshape(len(rows), -1) * math.sqrt(
                _get_kernel_scale(tangent_kernel)
            )
            primal = compute_primal_weights(tangent_kernel, prepared, coefficients, *gram)
            return {**state, "weights": primal}
        batch = rows[:]
        if prepared is not rows:
            self._cache["support"] = prepared
        inputs = batch if isinstance(batch, dict) else {"": batch}
        state |= {
            _ROWS_PREFIX + name: part.to(devices.HOST, copy=True) for name, part in inputs.items()
        }
        return {
            **state,
            "coefficients": weights.cpu(),
            "precision": torch.zeros(0, dtype=self._kernel_dtype),
        }

    def _compute_scores(self, batch: Batch) -> Tensor:
        network, k = self._get_network(batch), self.task.outputs
        tangent_kernel, rows = (
            self._build_kernel(network, self._resolve_kernel_kind(network, k)),
            Rows(batch),
        )
        if not all(part.isfinite().all() for part in _list_tensors(batch)):
            return torch.full((len(rows), k), torch.nan)  # the caller reports the non-finite row
        prepared = network.prepare_rows(rows)
        if self.projection:
            scores = (
                self._compute_sketch(tangent_kernel, prepared).cpu().double()
                @ self.fitted["weights"].double()
            )
        elif "weights" in self.fitted:
            scores = self._compute_primal_scores(tangent_kernel, prepared).cpu()
        else:
            scores = self._compute_dual_scores(tangent_kernel, prepared)
        if self.offset:
            scores = scores + network.compute_outputs(prepared).cpu()
        return scores + self.fitted["bias"]

    def _compute_primal_scores(self, tangent_kernel: TangentKernel, rows: Rows) -> Tensor:
        network, cotangents = tangent_kernel.network, _get_shared_cotangents(tangent_kernel)
        weights = self.fitted["weights"].detach().to(network.reference_tensor)
        if cotangents is not None and len(weights) * len(cotangents) > 1:
            scores = compute_scores_from_gradients(network, cotangents, rows, weights)
            if scores is not None:
                return scores
        design = JacobianDesign(network, rows, cotangents)
        parts = iter_slices(len(rows), design.batch_size)
        return torch.cat([design.evaluate(weights, part)[0] for part in parts])

    def _compute_dual_scores(self, tangent_kernel: TangentKernel, rows: Rows) -> Tensor:
        if "support" not in self._cache:
            saved = {
                k.removeprefix(_ROWS_PREFIX): v
                for k, v in self.fitted.items()
                if k.startswith(_ROWS_PREFIX)
            }
            self._cache["support"] = tangent_kernel.network.prepare_rows(Rows(saved.get("", saved)))
        support, coefficients = self._cache["support"], self.fitted["coefficients"].double()
        columns = coefficients.reshape(
            len(support) * tangent_kernel.coupled_outputs, -1
        ) * _get_kernel_scale(tangent_kernel)
        parts = []
        for row_slice in iter_slices(
            len(rows), max(1, 2**25 // (len(columns) * tangent_kernel.coupled_outputs))
        ):
            cross = (
                tangent_kernel(rows.select(row_slice), support, self.fitted["precision"].dtype)
                .cpu()
                .double()
            )
            parts.append(blas.matmul(cross.reshape(-1, len(columns)), columns))
        return torch.cat(parts).reshape(len(rows), -1)


class _PretrainedNTKHead(PretrainedTangentHead, NTKHead):
    """The class of `NTKHead(Pretrained(...))`. Its files name `NTKHead`."""

    stored_name = "PretrainedNTKHead"

    def get_settings(self) -> dict[str, Any]:
        return NTKHead.get_settings(self) | super().get_settings()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"head": NTKHead.stored_name}


def _list_tensors(batch: Batch) -> list[Tensor]:
    return list(batch.values()) if isinstance(batch, dict) else [batch]


def _get_kernel_scale(tangent_kernel: TangentKernel) -> float:
    """Return the factor that puts a shared kernel on the scale of one output's."""
    return 1.0 if tangent_kernel.kind == "full" else 1 / tangent_kernel.network.output_count


def _get_shared_cotangents(tangent_kernel: TangentKernel) -> Tensor | None:
    """Return the cotangents of a `JacobianDesign` with the scaled kernel; None if it is full."""
    if tangent_kernel.kind == "full":
        return None
    return tangent_kernel.cotangents * math.sqrt(_get_kernel_scale(tangent_kernel))
