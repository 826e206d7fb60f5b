"""Instantiation of `_target_` nodes, with errors that name the config key."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import hydra
from hydra.errors import InstantiationException
from omegaconf import OmegaConf

from w2s_torch.utils.errors import InputError


def instantiate_node(node: Any, key: str) -> Any:
    """Build the objects that a resolved config node describes.

    Args:
        node: Plain containers, in which each mapping with a `_target_` describes a call.
        key: The dotted key of `node`, for messages.

    Returns:
        `node`, with each such mapping replaced by the result of its call.

    Raises:
        InputError: A target rejects its arguments.
    """
    root = OmegaConf.create()
    OmegaConf.update(root, key, node)
    try:
        return hydra.utils.instantiate(OmegaConf.select(root, key), _convert_="all")
    except InstantiationException as error:
        cause = error.__cause__
        if not isinstance(cause, InputError | TypeError):
            raise
        match = re.search(r"full_key: (\S+)", str(error))
        full_key = match[1] if match else key
        if unknown := re.search(r"unexpected keyword argument '(\w+)'", str(cause)):
            raise InputError(
                f"{full_key}.{unknown[1]} is not a setting. --cfg job lists them."
            ) from cause
        raise InputError(
            str(cause) if f"{key}." in str(cause) else f"in {full_key}: {cause}"
        ) from cause


def has_target(node: Any) -> bool:
    """Return whether `node` is a mapping with a `_target_`."""
    return isinstance(node, Mapping) and "_target_" in node


def iter_target_nodes(node: Any) -> Iterator[dict[str, Any]]:
    """Yield each mapping with a `_target_` in nested containers, outermost first."""
    if has_target(node):
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from iter_target_nodes(child)
