"""Choosing the modules that LoRA adapts, and injecting the adapters through peft."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from w2s_torch.encoders.weights import import_optional
from w2s_torch.models.config import LoRA
from w2s_torch.models.layers import is_linear
from w2s_torch.utils.errors import InputError


def find_lora_targets(model: nn.Module, lora: LoRA) -> list[str]:
    """Return the full names of the modules of `model` that `lora` adapts.

    Raises:
        InputError: If an entry of `lora.targets` names no linear layer or ungrouped convolution.
    """
    # A pooler is either unused or copied into the head, which is trained in full.
    modules = {n: module for n, module in model.named_modules() if not n.startswith("pooler")}
    linear = [name for name, module in modules.items() if is_linear(module)]
    convolutions = [
        name for name, module in modules.items() if type(module) is nn.Conv2d and module.groups == 1
    ]

    def count_weights(names: list[str]) -> int:
        return sum(p.numel() for name in names for p in modules[name].parameters())

    if lora.targets is None:
        is_convolutional = count_weights(convolutions) > count_weights(linear)
        return linear + convolutions if is_convolutional else linear
    candidates, targets = linear + convolutions, set()
    for target in lora.targets:
        if not (matches := {name for name in candidates if f".{name}".endswith(f".{target}")}):
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in candidates}))
            raise InputError(
                f"lora.targets has {target!r}, which is no layer. Choose from: {choices}."
            )
        targets |= matches
    return [name for name in candidates if name in targets]


def create_peft_config(lora: LoRA, targets: Sequence[str], **settings: Any) -> Any:
    """Return the `peft.LoraConfig` that applies `lora` to the modules named `targets`."""
    return import_optional("peft").LoraConfig(
        r=lora.rank, lora_alpha=lora.scale * lora.rank, target_modules=list(targets), **settings
    )


@contextmanager
def ignore_layout_warning() -> Iterator[None]:
    """Hide peft's notice that it set `fan_in_fan_out` to match GPT-2's transposed weights."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out is set to")
        yield


def inject_adapters(model: nn.Module, lora: LoRA, targets: Sequence[str]) -> None:
    """Add adapters to the modules named `targets`, in place, and freeze every other parameter."""
    with ignore_layout_warning():
        import_optional("peft").inject_adapter_in_model(create_peft_config(lora, targets), model)
