"""Checking that autograd reaches the parameters that a module's forward pass uses."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from w2s_torch.ntk.graph import collect_nodes
from w2s_torch.utils import torch_internals
from w2s_torch.utils.errors import InputError

_CHECKPOINT_HINT = "Pass use_reentrant=False to torch.utils.checkpoint, or disable checkpointing"


def check_graph(forward: Callable[[], Tensor], parameters: Mapping[str, Tensor]) -> Tensor:
    """Run `forward` with gradients enabled, and refuse a graph that would give wrong ones.

    Args:
        forward: Runs the module on a small batch.
        parameters: The module's trainable parameters, by name.

    Returns:
        The detached result of `forward`.

    Raises:
        InputError: The graph reaches a parameter that is not in `parameters`, has a reentrant
            checkpoint, or omits a parameter that a custom autograd function uses.
    """
    with torch.enable_grad(), _CustomFunctionReads(parameters) as reads:
        outputs = forward()
    nodes = collect_nodes(outputs.grad_fn)
    parameter_ids = {id(parameter) for parameter in parameters.values()}
    for leaf in map(torch_internals.get_leaf_tensor, nodes):
        if isinstance(leaf, nn.Parameter) and id(leaf) not in parameter_ids:
            raise InputError(
                f"The module's forward pass uses a trainable parameter of shape {list(leaf.shape)} "
                "that is not in the parameters() of its copy. Either forward or a hook is a "
                "closure over the original module, or a layer is not registered. Define forward "
                "as a method, compile with module.compile(), and keep layers in nn.ModuleList."
            )
    if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        raise InputError(
            f"Reentrant checkpointing does not support torch.autograd.grad. {_CHECKPOINT_HINT}."
        )
    functions: list[torch_internals.Node] = [
        node for node in nodes if isinstance(node, FunctionCtx)
    ]
    function_inputs = {child for node in functions for child, _ in node.next_functions}
    for name in sorted(reads.names):
        if get_gradient_edge(parameters[name]).node not in function_inputs:
            raise InputError(
                f"{name} requires grad, but would get none: it is used inside a reentrant "
                "checkpoint or a custom autograd function that does not take it as an input. "
                f"{_CHECKPOINT_HINT}; or freeze it with requires_grad_(False)."
            )
    return outputs.detach()


class _CustomFunctionReads(TorchFunctionMode):
    """Collects the `names` of the parameters that operations inside custom functions read."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names: set[str] = set()
        self._names_by_id = {id(parameter): name for name, parameter in parameters.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_metadata = isinstance(result, torch.Size) or not isinstance(result, Tensor | tuple)
        if not is_metadata and torch_internals.is_inside_custom_function():
            apply_to_collection((args, kwargs), Tensor, self._record_read)
        return result

    def _record_read(self, tensor: Tensor) -> None:
        if name := self._names_by_id.get(id(tensor)):
            self.names.add(name)
