"""A private copy of a module, wrapped as a deterministic function from rows to outputs."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cudnn

from w2s_torch.data.rows import Batch, Rows, iter_slices
from w2s_torch.ntk.dispatch_modes import use_fast_matmul
from w2s_torch.ntk.validation import check_graph
from w2s_torch.utils import devices
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.torch_internals import disable_compilation, unwrap_compiled

_ACTIVATIONS_PER_BATCH = 2**23


@contextmanager
def enable_gradients() -> Iterator[None]:
    """Enable autograd, even inside `torch.no_grad` or `torch.inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def _disable_attention_fastpath() -> Iterator[None]:
    """Disable `MultiheadAttention`'s fast path, which has no derivatives and zeroes padding."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def copy_module(module: nn.Module) -> nn.Module:
    """Copy a module for differentiation.

    Args:
        module: The user's module, which is not modified.

    Returns:
        A deep copy in evaluation mode. A half-precision module is converted to float32.

    Raises:
        InputError: `module` is not an `nn.Module`, has uninitialized lazy layers, has no trainable
            parameter, or cannot be deep-copied.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be an nn.Module or a network such as MLP(), not {module!r}.")
    if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
        raise InputError(
            "The module has lazy layers. Call it on a batch first, to initialize its parameters."
        )
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError(
            "No parameter of the module requires grad. "
            "Call requires_grad_() on the layers to train, or use LinearProbe on its outputs."
        )
    with enable_gradients():
        copied = _copy_module(module).eval()
        is_half_precision = any(
            p.is_floating_point() and p.itemsize < 4 for p in copied.parameters()
        )
        return copied.float() if is_half_precision else copied


def _copy_module(module: nn.Module) -> nn.Module:
    """Deep-copy `module`, including the attributes that `copy.deepcopy` rejects or shares."""
    # Hooks such as weight_norm, spectral_norm and prune recompute these before each forward pass.
    memo: dict[int, Any] = {
        id(value): value.detach().clone()
        for submodule in module.modules()
        for value in vars(submodule).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        copied = copy.deepcopy(module, memo)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The module cannot be copied with copy.deepcopy ({error}). Remove the attribute that "
            "holds this object, or define __deepcopy__."
        ) from error
    # A compiled method is a plain function that stays bound to the original module.
    for original, submodule in zip(module.modules(), copied.modules(), strict=False):
        for name, value in vars(original).items():
            if inspect.isfunction(value) and vars(submodule).get(name) is value:
                vars(submodule)[name] = copy.deepcopy(unwrap_compiled(value), memo)
    return copied


def map_batch(batch: Batch, function: Any) -> Batch:
    """Apply `function` to `batch` if it is a tensor, or to each of its values if it is a dict."""
    if isinstance(batch, Mapping):
        return {name: function(tensor) for name, tensor in batch.items()}
    return function(batch)


def take_first_rows(rows: Rows, count: int) -> Batch:
    """Return a batch of the first `count` of `rows`, repeating them if there are fewer."""
    return rows[:count] if count <= len(rows) else rows[torch.arange(count) % len(rows)]


class JVPRoute(Enum):
    """The algorithms that compute the Jacobian-vector product J·v, fastest first."""

    FORWARD_MODE = auto()
    DOUBLE_BACKWARD = auto()
    """Differentiates the backward pass in its cotangent."""
    LOOP = auto()
    """One backward pass for each row and output, which needs first derivatives only."""


class Network:
    """A module as the function f(x; θ), [rows, outputs], of its trainable parameters θ.

    Args:
        module: A result of `copy_module`. A dict of inputs is passed to it as keyword arguments.
        rows: Input rows. The module is validated on the first three.

    Attributes:
        parameters: θ, by name.
        parameter_count: The number of elements of θ.
        reference_tensor: A tensor with the dtype and device of θ.
        output_count: The number of outputs per row.
        activation_count: The number of activations per row.
        batch_size: The number of rows per forward pass, chosen from `activation_count`.
        jvp_route: The fastest correct algorithm for J·v, or None until it has been selected.

    Raises:
        InputError: The module fails on `rows`, does not return [rows, outputs], is random, mixes
            the rows of a batch, or uses parameters that autograd does not reach.
    """

    def __init__(self, module: nn.Module, rows: Rows) -> None:
        self.module, self._uses_logit_output = module, False
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.reference_tensor = next(iter(self.parameters.values())).detach()
        self.parameter_count = sum(parameter.numel() for parameter in self.parameters.values())
        self.jvp_route: JVPRoute | None = None
        self._is_recurrent = any(isinstance(part, nn.RNNBase) for part in module.modules())
        self.output_count, self.activation_count = self._validate_in_fastest_layout(rows)
        batch_size = min(max(_ACTIVATIONS_PER_BATCH // self.activation_count, 8), 1024)
        self.batch_size = devices.scale_chunk_size(batch_size, self.reference_tensor.device)

    def __call__(self, batch: Batch, parameters: Mapping[str, Tensor] | None = None) -> Tensor:
        """Run the module on a batch.

        Args:
            batch: A tensor [rows, ...] or a dict of them, on any device.
            parameters: Tensors that replace the module's parameters of the same names.

        Returns:
            The outputs, [rows, outputs].
        """
        return self.forward_inputs(map_batch(batch, self.cast_input), parameters)

    def forward_inputs(self, inputs: Batch, parameters: Mapping[str, Tensor] | None) -> Tensor:
        """Run the module on inputs that already have the right device and dtype.

        Args:
            inputs: A tensor [rows, ...] or a dict of them, converted by `cast_input`.
            parameters: Tensors that replace the module's parameters of the same names, or None.

        Returns:
            The outputs, [rows, outputs].

        Raises:
            InputError: The module does not return one vector per row.
        """
        args, kwargs = ((), inputs) if isinstance(inputs, dict) else ((inputs,), {})
        # cuDNN's recurrent layers have no derivative in evaluation mode.
        with (
            _disable_attention_fastpath(),
            disable_compilation(),
            devices.override_attribute(cudnn, "enabled", cudnn.enabled and not self._is_recurrent),
        ):
            if parameters is None:
                result = self.module(*args, **kwargs)
            else:
                result = torch.func.functional_call(self.module, dict(parameters), args, kwargs)
        outputs = _to_output_matrix(result, len(next(iter(args or kwargs.values()))))
        return outputs[:, 1:] - outputs[:, :1] if self._uses_logit_output else outputs

    def cast_input(self, values: Tensor) -> Tensor:
        """Return a copy of `values` with the device and dtype of θ, which the module may modify.

        Token ids and masks (int64, int32 and bool) keep their dtype.
        """
        keeps_dtype = values.dtype in (torch.int64, torch.int32, torch.bool)
        return values.to(
            self.reference_tensor.device,
            values.dtype if keeps_dtype else self.reference_tensor.dtype,
            copy=True,
        )

    def use_logit_output(self) -> None:
        """Make all later calls return the single logit f₁ − f₀ instead of two outputs."""
        self._uses_logit_output, self.output_count = True, 1

    def prepare_rows(self, rows: Rows) -> Rows:
        """Return `rows` in the fastest form for repeated passes. This class leaves them as is."""
        return rows

    def compute_outputs(self, rows: Rows) -> Tensor:
        """Return the outputs [n, outputs] of all `rows`, computed in batches without gradients."""
        with torch.no_grad(), use_fast_matmul(self.reference_tensor.device):
            return torch.cat(
                [self(rows[row_slice]) for row_slice in iter_slices(len(rows), self.batch_size)]
            )

    def _validate_on_sample(self, rows: Rows) -> tuple[int, int]:
        """Check that rows are independent, and return the outputs and activations per row."""
        activation_counts = [1]

        def count_activations(_module: nn.Module, _inputs: Any, result: Any) -> None:
            activation_counts.append(result.numel() // 3 if isinstance(result, Tensor) else 0)

        try:
            with torch.no_grad(), ExitStack() as hooks:
                for submodule in self.module.modules():
                    if not isinstance(submodule, torch.jit.ScriptModule):
                        hooks.enter_context(submodule.register_forward_hook(count_activations))
                outputs_of_three = self(take_first_rows(rows, 3))
            with enable_gradients():
                outputs_of_two = check_graph(
                    lambda: self(take_first_rows(rows, 2)), self.parameters
                )
        except (RuntimeError, TypeError, IndexError) as error:
            raise InputError(
                f"The module fails on rows of shape {list(rows.shape[1:])} and type "
                f"{rows.dtype}: {error}"
            ) from error
        if (outputs_of_three[:2] - outputs_of_two).norm() > 1e-2 * outputs_of_three.norm():
            raise make_batch_dependence_error()
        return outputs_of_three.shape[1], sum(activation_counts)

    def _validate_in_fastest_layout(self, rows: Rows) -> tuple[int, int]:
        """Store 2-D convolutions channels-last, where they and pooling are much faster on a CPU."""
        layers = [m for m in self.module.modules() if isinstance(m, nn.Conv2d)]
        if layers:
            with suppress(InputError):  # `view` may require the contiguous layout
                for layer in layers:
                    layer.to(memory_format=torch.channels_last)
                return self._validate_on_sample(rows)
        for layer in layers:
            layer.to(memory_format=torch.contiguous_format)
        return self._validate_on_sample(rows)

    def flatten_parameters(self) -> Tensor:
        """Return θ as one detached vector, [parameter_count]."""
        return flatten_tensors(self.parameters.values()).detach()

    def load_parameters(self, flat: Tensor) -> None:
        """Set θ, in place, to the vector `flat`, [parameter_count]."""
        with torch.no_grad():
            for name, values in self.split_parameters(flat).items():
                self.parameters[name].copy_(values)

    def split_parameters(self, flat: Tensor) -> dict[str, Tensor]:
        """Invert `flatten_parameters`.

        Args:
            flat: Vectors [..., parameter_count].

        Returns:
            Views of `flat` with the names and shapes of θ, after the leading dimensions.
        """
        parts = flat.split([parameter.numel() for parameter in self.parameters.values()], -1)
        views = {}
        for (name, parameter), part in zip(self.parameters.items(), parts, strict=True):
            view = part.view(flat.shape[:-1] + _to_channels_last_order(parameter).shape)
            views[name] = view.movedim(-1, -3) if parameter.ndim == 4 else view
        return views

    def compute_vjp(
        self, outputs: Tensor, cotangent: Tensor, **options: bool
    ) -> tuple[Tensor, ...]:
        """Compute the vector-Jacobian product, the gradient of Σ cotangent · outputs.

        Args:
            outputs: A result of this network, [rows, outputs], with its autograd graph.
            cotangent: [rows, outputs].
            **options: Passed to `torch.autograd.grad`. By default the graph is retained.

        Returns:
            One gradient for each of `parameters`, zero for those that are unused.

        Raises:
            InputError: `outputs` does not require grad.
        """
        if not outputs.requires_grad:
            raise InputError(
                "The module's output depends on no parameter that requires grad. "
                "Check its forward pass for no_grad and detach."
            )
        parameters, options = list(self.parameters.values()), {"retain_graph": True, **options}
        return torch.autograd.grad(
            outputs, parameters, cotangent, materialize_grads=True, **options
        )


def flatten_tensors(parts: Any) -> Tensor:
    """Concatenate dense or sparse tensors into one vector, 4-D ones in channels-last order."""
    return torch.cat([_to_channels_last_order(part.to_dense()).reshape(-1) for part in parts])


def _to_channels_last_order(tensor: Tensor) -> Tensor:
    """Permute a 4-D weight to channels-last order, so that flattening it needs no copy."""
    return tensor.movedim(1, -1) if tensor.ndim == 4 else tensor


def make_batch_dependence_error() -> InputError:
    """Return the error for a module whose output is not a function of each row alone."""
    return InputError(
        "The module's output for a row depends on the other rows of its batch, or is random, even "
        "in evaluation mode. Use running statistics in BatchNorm, and no dropout in eval()."
    )


def _to_output_matrix(result: Any, row_count: int) -> Tensor:
    if isinstance(result, Mapping):
        result = next((result[key] for key in ("logits", "pooler_output") if key in result), result)
    if not isinstance(result, Tensor):
        raise InputError(
            f"The module returns a {type(result).__name__} with no logits or pooler_output. "
            "Wrap it in a module that returns one tensor of shape [rows, outputs]."
        )
    matrix = torch.atleast_1d(result)
    if (row_count > 1 and len(matrix) != row_count) or sum(
        size > 1 for size in matrix.shape[1:]
    ) > 1:
        raise InputError(
            f"The module returns shape {list(result.shape)} for {row_count} rows. "
            "Pool over tokens or pixels, so that it returns [rows, outputs]."
        )
    return matrix.reshape(row_count, -1)
