"""Caching of the outputs of a network's frozen layers.

A frozen submodule whose inputs depend on no trainable parameter is replaced by a stub that returns
its recorded output. Only the outputs that the rest of the network reads are stored.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from w2s_torch.data.rows import Batch, Rows, iter_slices
from w2s_torch.ntk.dispatch_modes import use_fast_matmul
from w2s_torch.ntk.network import Network, enable_gradients, take_first_rows
from w2s_torch.utils import memory, progress
from w2s_torch.utils.torch_internals import TorchDispatchMode, get_pytree

_INPUT_PREFIX = "#input"
_MAX_MEMORY_FRACTION = 0.5


def cache_frozen_prefix(network: Network, rows: Rows) -> Network:
    """Wrap a network so that its frozen layers run only once per row.

    Args:
        network: The network, which may have frozen parameters.
        rows: Input rows. The first four are used to verify the cache.

    Returns:
        A `PrefixCachedNetwork` if there are frozen layers whose replayed outputs reproduce the
        network's, and otherwise `network`.
    """
    if all(parameter.requires_grad for parameter in network.module.parameters()):
        return network
    with enable_gradients():
        expected = network(take_first_rows(rows, 2))
        for materialize_zeros in (False, True):
            with suppress(RuntimeError, TypeError, LookupError, AttributeError, ValueError):
                cached_network = PrefixCachedNetwork(
                    network, take_first_rows(rows, 3), materialize_zeros
                )
                actual = cached_network(
                    cached_network.prepare_rows(Rows(take_first_rows(rows, 4)))[:2]
                )
                if cached_network.stubs and (actual - expected).norm() <= 1e-4 * expected.norm():
                    return cached_network
    return network


class PrefixCachedNetwork(Network):
    """A `Network` that also accepts the cached rows that `prepare_rows` returns.

    Cached rows are a dict of the inputs and the frozen submodules' outputs. An entry that is never
    read is stored as a placeholder of shape [rows, 0, ...], and replayed as zeros.

    Args:
        network: The network whose module and parameters are shared.
        sample: A batch on which to trace the frozen submodules.
        materialize_zeros: Whether to allocate those zeros, as in-place operations require, or to
            broadcast a scalar.
    """

    def __init__(self, network: Network, sample: Batch, materialize_zeros: bool) -> None:
        vars(self).update(vars(network))
        self.materialize_zeros = materialize_zeros
        frozen = {
            name: module
            for name, module in self.module.named_modules()
            if not any(parameter.requires_grad for parameter in module.parameters())
        }
        row_count = len(Rows(sample))
        self.stubs: dict[str, _ReplayStub] = {}
        for name, results in self._record_outputs(sample, frozen).items():
            leaves = [leaf for leaf in get_pytree().tree_leaves(results) if leaf is not None]
            if all(
                isinstance(leaf, Tensor)
                and not leaf.requires_grad
                and leaf.shape[:1] == (row_count,)
                for leaf in leaves
            ):
                self.stubs[name] = _ReplayStub(frozen[name], results)
        nested_names = [
            n for n in self.stubs if any(n.startswith(f"{outer}.") for outer in self.stubs)
        ]
        self.stubs = {name: stub for name, stub in self.stubs.items() if name not in nested_names}
        with torch.no_grad(), _DependencyTracker(self._compute_cache_entries(sample)) as tracker:
            self.required_keys = tracker.find_dependencies(self(tracker.sources))

    def _record_outputs(
        self, batch: Batch, modules: Mapping[str, nn.Module], required_keys: Any = None
    ) -> dict[str, list[Any]]:
        """Return a copy of the output of each call to each of `modules`, by module name."""
        results: dict[str, list[Any]] = defaultdict(list)

        def record_output(name: str, _module: nn.Module, _inputs: Any, result: Any) -> None:
            is_required = required_keys is None or any(
                key.startswith(f"{name}#") for key in required_keys
            )
            convert = Tensor.clone if is_required else _make_placeholder
            results[name].append(get_pytree().tree_map_only(Tensor, convert, result))
            if (
                required_keys is not None
                and sum(map(len, results.values())) == self._total_call_count
            ):
                raise _StopForwardError

        with ExitStack() as hooks, suppress(_StopForwardError):
            for name, module in modules.items():
                hooks.enter_context(module.register_forward_hook(partial(record_output, name)))
            super().__call__(batch)
        return results

    @property
    def _total_call_count(self) -> int:
        return sum(stub.call_count for stub in self.stubs.values())

    def _compute_cache_entries(
        self, batch: Batch, required_keys: set[str] | None = None
    ) -> dict[str, Tensor]:
        inputs = batch if isinstance(batch, Mapping) else {"": batch}
        values = {_INPUT_PREFIX + name: tensor for name, tensor in inputs.items()}
        if required_keys is not None:
            values = {
                key: tensor if key in required_keys else _make_placeholder(tensor)
                for key, tensor in values.items()
            }
        modules = {name: stub.original for name, stub in self.stubs.items()}
        for name, results in self._record_outputs(batch, modules, required_keys).items():
            tensors = (leaf for leaf in get_pytree().tree_leaves(results) if leaf is not None)
            values |= {f"{name}#{index}": leaf for index, leaf in enumerate(tensors)}
        return values

    def prepare_rows(self, rows: Rows) -> Rows:
        """Run the frozen submodules on all rows, and cache their outputs on the CPU.

        Args:
            rows: The n input rows.

        Returns:
            The cached rows; or `rows` unchanged, if the cache would exceed half of the available
            memory or its shapes vary between batches.
        """
        cache: dict[str, Tensor] = {}
        for row_slice in progress.track_progress(
            list(iter_slices(len(rows), self.batch_size)), "Frozen layers"
        ):
            with torch.no_grad(), use_fast_matmul(self.reference_tensor.device):
                values = self._compute_cache_entries(rows[row_slice], self.required_keys)
            if not cache:
                if (
                    sum(tensor[0].nbytes for tensor in values.values()) * len(rows)
                    > _MAX_MEMORY_FRACTION * memory.get_available_memory()
                ):
                    return rows
                cache = {
                    key: torch.empty(len(rows), *tensor.shape[1:], dtype=tensor.dtype)
                    for key, tensor in values.items()
                }
            if values.keys() != cache.keys() or any(
                tensor.shape != cache[key][row_slice].shape for key, tensor in values.items()
            ):
                return rows  # the control flow depends on the data
            for key, tensor in values.items():
                cache[key][row_slice] = tensor
        return Rows(cache) if cache else rows

    def __call__(self, batch: Batch, parameters: Mapping[str, Tensor] | None = None) -> Tensor:
        """Return the outputs [rows, outputs] for a batch of either raw or cached rows."""
        if not isinstance(batch, Mapping) or not any(
            key.startswith(_INPUT_PREFIX) for key in batch
        ):
            return super().__call__(batch, parameters)
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in batch.items():
            name, _, index = key.partition("#")
            groups[name][index.removeprefix("input")] = self._restore_entry(tensor)
        inputs = groups.pop("")
        with self._install_stubs(groups):
            return self.forward_inputs(inputs.get("", inputs), parameters)

    def _restore_entry(self, tensor: Tensor) -> Tensor:
        tensor = self.cast_input(tensor)
        if tensor.shape[1:2] != (0,):
            return tensor
        zeros = tensor.new_zeros(()).expand(len(tensor), *tensor.shape[2:])
        return zeros.clone() if self.materialize_zeros else zeros

    @contextmanager
    def _install_stubs(self, outputs: Mapping[str, Mapping[str, Tensor]]) -> Iterator[None]:
        stubs = {id(stub.original): stub for stub in self.stubs.values()}
        attachments = [
            (self.module.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2], child)
            for path, child in self.module.named_modules(remove_duplicate=False)
            if id(child) in stubs
        ]
        for name, stub in self.stubs.items():
            stub.load_outputs(iter(outputs.get(name, {}).values()))
        try:
            for parent, name, child in attachments:
                setattr(parent, name, stubs[id(child)])
            yield
        finally:
            for parent, name, child in attachments:
                setattr(parent, name, child)


class _StopForwardError(Exception):
    """Stops a forward pass once its last frozen output has been recorded."""


def _make_placeholder(values: Tensor) -> Tensor:
    return values.new_empty(len(values), 0, *values.shape[1:])


class _ReplayStub(nn.Module):
    """Replaces `original`: forwards attribute access to it, and returns its cached outputs."""

    def __init__(self, original: nn.Module, results: list[Any]) -> None:
        super().__init__()
        vars(self)["original"] = original
        self.call_count, self.training = len(results), False
        leaves, self.tree_spec = get_pytree().tree_flatten(results)
        self.is_tensor = [leaf is not None for leaf in leaves]
        self.results: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        if "original" not in vars(self):  # while being copied
            raise AttributeError(name)
        return getattr(vars(self)["original"], name)

    def load_outputs(self, tensors: Iterator[Tensor]) -> None:
        leaves = [next(tensors, None) if is_tensor else None for is_tensor in self.is_tensor]
        self.results = get_pytree().tree_unflatten(leaves, self.tree_spec)

    def forward(self, *_: Any, **__: Any) -> Any:
        return self.results.pop(0)


class _DependencyTracker(TorchDispatchMode):
    """Tracks which of `sources` each tensor was computed from."""

    def __init__(self, sources: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.sources = {key: tensor.clone() for key, tensor in sources.items()}
        self._dependencies = {
            tensor.untyped_storage(): {key} for key, tensor in self.sources.items()
        }
        self._control_dependencies: set[str] = set()

    def find_dependencies(self, values: Any) -> set[str]:
        """Return the keys of the sources on which `values` depend."""
        return self._control_dependencies.union(
            *(self._dependencies.get(s, ()) for s in _list_storages(values))
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        dependencies = self.find_dependencies((args, kwargs))
        for storage in _list_storages(result):
            self._dependencies.setdefault(storage, set()).update(dependencies)
        if isinstance(result, bool | int | float):
            self._control_dependencies |= dependencies
        return result


def _list_storages(values: Any) -> list[torch.UntypedStorage]:
    return [v.untyped_storage() for v in get_pytree().tree_leaves(values) if isinstance(v, Tensor)]
