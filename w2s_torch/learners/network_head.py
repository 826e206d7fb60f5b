"""The base of the heads that hold a network: building, saving and restoring it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from w2s_torch.data.rows import Batch, Rows, iter_slices
from w2s_torch.learners.learner import Learner
from w2s_torch.models.architectures import Architecture, Standardize
from w2s_torch.ntk.network import Network, copy_module, enable_gradients, map_batch
from w2s_torch.ntk.prefix import cache_frozen_prefix
from w2s_torch.solvers import Solver
from w2s_torch.solvers.features import check_finite
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.serializable import InputRequirements

_STATE_PREFIX = "network."


class NetworkHead(Learner):
    """A head on a private copy of `module`, taken at construction, or on an `Architecture`.

    The copy is not a submodule, since a trainer would switch its mode. All its weights are saved,
    and a module given to `load` supplies only its structure.
    """

    _initial_module: nn.Module | Architecture

    def __init__(self, module: nn.Module | Architecture, solver: Solver, bias: bool) -> None:
        super().__init__(solver, bias)
        vars(self)["_initial_module"] = self._copy_initial_module(module)
        self._cache: dict[str, Any] = {}  # what scoring derives from `fitted`, for reuse
        self._shape: list[int] = []  # the output count, then the shape of a row

    def _copy_initial_module(self, module: Any) -> Any:
        return module if isinstance(module, Architecture) else copy_module(module)

    @property
    def needs(self) -> InputRequirements:
        """The view of the data that the architecture reads."""
        view = (
            self._initial_module.encoder_overrides
            if isinstance(self._initial_module, Architecture)
            else {}
        )
        return InputRequirements(rotation_invariant=False, linear=False, view=view)

    def __repr__(self) -> str:
        return (
            super()
            .__repr__()
            .replace("module=None", f"module={type(self._initial_module).__name__}(...)")
        )

    def get_settings(self) -> dict[str, Any]:
        """Return the constructor's arguments. A user's own `module` is given as None."""
        architecture = (
            self._initial_module if isinstance(self._initial_module, Architecture) else None
        )
        return {"module": architecture, "solver": self.solver}

    def get_identity(self) -> list[Any]:
        """Return `describe()`, and the initial weights of a user's own module."""
        if isinstance(self._initial_module, Architecture):
            return [self.describe()]
        trainable = [parameter.requires_grad for parameter in self._initial_module.parameters()]
        return [self.describe(), self._initial_module.state_dict(), trainable]

    def _get_clone_memo(self) -> dict[int, Any]:
        return super()._get_clone_memo() | {
            id(self._cache): {},
            id(self._initial_module): self._initial_module,
        }

    def release_memory(self) -> None:
        """Free the network, which scoring rebuilds from `fitted`."""
        self._cache = {}

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        """Restore a fit and its network; raise `InputError` if the module does not match."""
        super().set_extra_state(state)
        self._cache = {"module": self._restore_module()} if self.fitted else {}

    def _build_network(self, rows: Rows, outputs: int) -> Network:
        """Return the network at its initial weights. An `Architecture` gets `outputs` outputs."""
        self._set_score_batch_size(rows.shape[1:])
        for row_slice in iter_slices(len(rows), self.score_batch_size):
            map_batch(
                rows[row_slice], lambda part, first=row_slice.start: check_finite(part, first)
            )
        with enable_gradients():
            module = self._build_module(rows.shape[1:], outputs, rows.dtype)
            if isinstance(self._initial_module, Architecture):
                for layer in module.modules():
                    if isinstance(layer, Standardize):
                        layer.fit_statistics(rows)
            if self._trains_in_float64:
                module.double()
            self._cache, self._shape = {"module": module}, [outputs, *rows.shape[1:]]
            return Network(module.to(self.device), rows)

    def _build_module(self, shape: Any, outputs: int, dtype: torch.dtype) -> nn.Module:
        if not isinstance(self._initial_module, Architecture):
            return copy_module(self._initial_module)
        module = self._initial_module.build(shape, outputs).eval()
        return module.double() if dtype == torch.float64 else module

    def _set_score_batch_size(self, shape: Any) -> None:
        self.score_batch_size = min(Learner.score_batch_size, max(2**26 // math.prod(shape), 1))

    def _extract_network_state(self) -> dict[str, Tensor]:
        """Return the part of `fitted` that `_restore_module` reads."""
        module = self._cache["module"]
        state = {k: v for k, v in module.state_dict().items() if isinstance(v, Tensor)}
        return {
            **{_STATE_PREFIX + name: part.cpu() for name, part in state.items()},
            "trainable": torch.tensor([p.requires_grad for p in module.parameters()]),
            "shape": torch.tensor(self._shape),
        }

    def _restore_module(self) -> nn.Module:
        outputs, *shape = self.fitted["shape"].tolist()
        self._set_score_batch_size(shape)
        state = {
            k.removeprefix(_STATE_PREFIX): v
            for k, v in self.fitted.items()
            if k.startswith(_STATE_PREFIX)
        }
        with enable_gradients():
            module = self._build_module(shape, outputs, next(iter(state.values())).dtype)
            shapes = {k: v.shape for k, v in module.state_dict().items() if isinstance(v, Tensor)}
            for name in sorted(shapes.keys() | state.keys()):
                if name not in state or shapes.get(name) != state[name].shape:
                    raise InputError(
                        f"The module differs from the one that was fitted, at {name}. "
                        "Pass one of the same architecture."
                    )
            module.load_state_dict(state, strict=False)
            for parameter, flag in zip(module.parameters(), self.fitted["trainable"], strict=True):
                parameter.requires_grad_(bool(flag))
        return module

    def _get_network(self, batch: Batch) -> Network:
        """Return the fitted network on this head's device, after checking that `batch` suits it."""
        rows, shape = Rows(batch), self.fitted["shape"].tolist()[1:]
        has_fixed_shape = (
            len(shape) == 1 and rows.dtype.is_floating_point and not isinstance(batch, dict)
        )
        if has_fixed_shape and list(rows.shape[1:]) != shape:
            raise InputError(
                f"The head was fitted on {shape[0]} features, and these rows have shape "
                f"{list(rows.shape[1:])}."
            )
        if self._cache.get("key") != (self.device, rows.shape[1:]):
            with enable_gradients():
                module = (self._cache.get("module") or self._restore_module()).to(self.device)
            network = self._match_outputs(Network(module, rows), self.task.outputs)
            self._cache = {"module": module, "key": (self.device, rows.shape[1:])}
            self._cache["network"] = cache_frozen_prefix(network, rows)
        return self._cache["network"]

    def _match_outputs(self, network: Network, outputs: int) -> Network:
        """Return `network` with one output for each of the task's."""
        if (network.output_count, outputs) == (2, 1):
            network.use_logit_output()
        if network.output_count != outputs:
            raise InputError(
                f"The module has {network.output_count} outputs, and the task needs {outputs}"
                f"{' or 2' * (outputs == 1)}. Give it a last layer of that size."
            )
        return network
