"""Memory checks of a pretrained model, before it is loaded and before it is trained."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from w2s_torch.utils import memory


def require_weight_memory(name: str | Path, directory: Path) -> None:
    """Raise `InputError` if a model's safetensors files do not fit in memory as float32."""
    weight_count = 0
    for path in (*directory.glob("model.safetensors"), *directory.glob("model-*.safetensors")):
        # The model's loader reports a damaged file.
        with suppress(OSError, SafetensorError), safe_open(path, "np") as file:
            weight_count += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
    description = f"The {weight_count:,} float32 weights of {name}"
    memory.require_memory(4 * weight_count, description, "Name a smaller model.")


def require_training_memory(name: str | Path, parameters: Sequence[Tensor]) -> None:
    """Raise `InputError` if the gradients and Adam's two moments of `parameters` do not fit."""
    weight_count = sum(parameter.numel() for parameter in parameters)
    memory.require_memory(
        3 * sum(parameter.nbytes for parameter in parameters),
        f"The gradients and optimizer state of {weight_count:,} weights of {name}",
        "Use finetune_lora (in Python, lora=LoRA()), or a smaller model.",
        parameters[0].device,
    )
