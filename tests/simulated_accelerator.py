"""An accelerator that computes on the CPU, and enforces CUDA's rules of tensor placement.

A tensor is on the accelerator if its storage is tagged. A torch function mode reports the device of
such tensors, tags the results of operations on them, raises on an operation that mixes devices or
calls `numpy()`, and counts transfers. Operations inside autograd's backward pass are not checked.
"""

import contextlib
from collections.abc import Iterator
from unittest.mock import patch

import torch
from lightning import Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode

_HOST = torch.device("cpu")
_TAG = "is_on_simulated_accelerator"
_SCALAR_READS = {"item", "__bool__", "__float__", "__int__", "__index__", "__format__", "equal"}
_DATA_DEPENDENT_SHAPES = {"nonzero", "unique", "bincount", "masked_select", "repeat_interleave"}
_SHAPE_ONLY_OPERANDS = {"view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type"}
_METADATA = {"shape", "dtype", "ndim", "requires_grad", "__len__", "dim", "size", "numel"}


class SimulatedAccelerator(TorchFunctionMode):
    """The function mode of `simulate_accelerator`.

    Attributes:
        uploads: The number of values of each copy to the accelerator, other than indices.
        downloads: The number of values of each copy to the host.
        synchronization_count: Downloads, reads of a scalar and results of data-dependent shape.
        operation_count: Calls that return a tensor on the accelerator.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.uploads: list[int] = []
        self.downloads: list[int] = []
        self.synchronization_count = self.operation_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "__get__":
            name = function.__self__.__name__
        if name in _METADATA:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "type_as"):
            return self._convert(name, *args, **kwargs)
        tensors = _find_tensors((*args, *kwargs.values()))
        locations = list(map(_is_tagged, tensors))
        if kwargs.get("device") is not None:
            is_requested = torch.device(kwargs["device"]).type == self.device.type
            if is_requested and "generator" in kwargs:
                raise RuntimeError(f"{name} got a host generator for {self.device}.")
            result = function(*args, **kwargs | {"device": _HOST} if is_requested else kwargs)
            if name == "as_tensor" and any(locations) != is_requested:
                result = result.clone()
            return self._tag(result) if is_requested else result
        if not any(locations):
            return function(*args, **kwargs)
        if name in ("device", "is_cpu"):
            return self.device if name == "device" else False
        if name in ("numpy", "__array__"):
            raise TypeError(f"Cannot convert a tensor on {self.device} to NumPy.")
        if name in ("__getitem__", "__setitem__", "copy_"):
            self._check_indexing(name, *args)
        elif name in _SHAPE_ONLY_OPERANDS and not locations[0]:
            return function(*args, **kwargs)
        elif name not in _SHAPE_ONLY_OPERANDS and name != "__set__" and not all(locations):
            self._check_host_operands(name, tensors, locations)
        if name == "tolist":
            self._count_transfer(args[0], is_upload=False)
        self.synchronization_count += name in _SCALAR_READS or name in _DATA_DEPENDENT_SHAPES
        result = function(*args, **kwargs)
        return result if name == "copy_" else self._tag(result)

    def _convert(self, name, tensor, *args, **kwargs):
        was_tagged = is_tagged = _is_tagged(tensor)
        dtype = kwargs.get("dtype")
        for target in (_HOST,) if name == "cpu" else (*args, kwargs.get("device")):
            if isinstance(target, Tensor):
                is_tagged, dtype = _is_tagged(target), target.dtype
            elif isinstance(target, torch.dtype):
                dtype = target
            elif isinstance(target, str | torch.device):
                is_tagged = torch.device(target).type == self.device.type
        if is_tagged != was_tagged:
            self._count_transfer(tensor, is_upload=is_tagged)
        result = tensor.to(
            dtype=dtype or tensor.dtype,
            copy=kwargs.get("copy", False) or is_tagged != was_tagged,
            memory_format=kwargs.get("memory_format", torch.preserve_format),
        )
        return self._tag(result) if is_tagged else result

    def _check_host_operands(self, name, tensors, locations):
        """Accept only host scalars, which must not be the target of an in-place operation."""
        is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        has_host_array = any(t.ndim for t, tag in zip(tensors, locations, strict=True) if not tag)
        if has_host_array or (is_in_place and not locations[0]):
            raise RuntimeError(f"{name} got tensors on both {self.device} and the host.")

    def _check_indexing(self, name, tensor, *arguments):
        indices = [] if name == "copy_" else _find_tensors(arguments[:1])
        if not _is_tagged(tensor) and any(map(_is_tagged, indices)):
            raise RuntimeError(f"A host tensor was indexed by a tensor on {self.device}.")
        if name == "__getitem__":
            self.synchronization_count += any(
                index.dtype == torch.bool and _is_tagged(index) for index in indices
            )
            return
        value = arguments[0 if name == "copy_" else 1]
        if isinstance(value, Tensor) and _is_tagged(value) != _is_tagged(tensor):
            if indices and (value.ndim or _is_tagged(value)):
                raise RuntimeError("An indexed assignment got a value on another device.")
            self._count_transfer(value, is_upload=_is_tagged(tensor))

    def _count_transfer(self, tensor, is_upload):
        if not is_upload:
            self.downloads.append(tensor.numel())
            self.synchronization_count += 1
        elif tensor.is_floating_point():
            self.uploads.append(tensor.numel())

    def _tag(self, result):
        for tensor in _find_tensors((result,)):
            if tensor.dtype == torch.float64 and self.device.type == "mps":
                raise TypeError("MPS does not support float64.")
            setattr(tensor.untyped_storage(), _TAG, True)
            self.operation_count += 1
        return result


def _is_tagged(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _TAG)


def _find_tensors(values) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += _find_tensors(value)
    return tensors


@contextlib.contextmanager
def simulate_accelerator(device_type: str = "xpu") -> Iterator[SimulatedAccelerator]:
    """Make a simulated device the default one, and that of a trainer with `accelerator="auto"`.

    Args:
        device_type: The type that tensors report. With "mps", float64 tensors raise `TypeError`.
    """
    device = torch.device(device_type, 0)

    def build_trainer(**settings):
        if settings["accelerator"] == "auto":
            settings |= {"accelerator": "cpu", "strategy": SingleDeviceStrategy(device)}
        return Trainer(**settings)

    with (
        patch("w2s_torch.learners.trainer.Trainer", build_trainer),
        patch("w2s_torch.utils.devices.get_default_device", lambda: device),
        patch.object(CPUAccelerator, "setup_device", lambda *_: None),
        patch("torch.random.fork_rng", lambda *_, **__: contextlib.nullcontext()),
        SimulatedAccelerator(device) as accelerator,
    ):
        yield accelerator
