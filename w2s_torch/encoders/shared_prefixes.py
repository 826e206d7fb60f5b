"""Last-token features of a causal model, with each prefix that rows share computed once.

The rows of a batch form a prefix tree. Its nodes are run as one sequence, in which each token has
its position within its row and attends only to its ancestors.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

ATTENTION_WINDOW_SETTINGS = (
    "sliding_window",
    "attention_chunk_size",
    "window_size",
    "attention_window",
)
"""The fields of a transformers config that limit how far a token attends."""
_BATCH_NODES = 384  # the attention over a batch is quadratic in its node count
_MAX_NODE_FRACTION = 0.75


def count_shared_tokens(rows: Sequence[NDArray]) -> NDArray:
    """Return for each of n `rows` of token ids the length of its common prefix with the last."""
    counts = np.zeros(len(rows), dtype=np.int64)
    for index in range(1, len(rows)):
        length = min(len(rows[index - 1]), len(rows[index]))
        counts[index] = np.append(rows[index - 1][:length] != rows[index][:length], True).argmax()
    return counts


def is_worth_sharing(rows: Sequence[NDArray]) -> bool:
    """Return whether a quarter of the tokens of `rows` repeat the prefix of the previous row."""
    return count_shared_tokens(rows).sum() >= (1 - _MAX_NODE_FRACTION) * sum(map(len, rows))


def should_run_as_tree(rows: Sequence[NDArray], max_nodes: int, can_pad: bool) -> bool:
    """Return whether one batch is better run as a prefix tree than as separate rows.

    Args:
        rows: The token ids of b rows.
        max_nodes: The model's context length, which the tree must not exceed.
        can_pad: Whether separate rows may have unequal lengths.
    """
    node_count = sum(map(len, rows)) - count_shared_tokens(rows).sum()
    avoids_padding = len(set(map(len, rows))) > 1 and (node_count <= _BATCH_NODES or not can_pad)
    return node_count <= max_nodes and (avoids_padding or is_worth_sharing(rows))


def make_prefix_batches(rows: Sequence[NDArray], max_nodes: int) -> list[NDArray] | None:
    """Partition rows into batches within which they share long prefixes.

    Args:
        rows: The token ids of n rows.
        max_nodes: The model's context length, which the tree of a batch must not exceed.

    Returns:
        The row indices of each batch, in lexicographic order; None if too few tokens are shared.
    """
    order = np.array(sorted(range(len(rows)), key=lambda row: rows[row].tobytes()))
    rows = [rows[row] for row in order.tolist()]
    if not is_worth_sharing(rows):
        return None
    starts, node_count = [], 0
    for index, (row, shared_count) in enumerate(zip(rows, count_shared_tokens(rows), strict=True)):
        node_count += len(row) - shared_count
        limit = 4 * _BATCH_NODES if 2 * shared_count > len(row) else _BATCH_NODES
        if index and node_count > min(limit, max_nodes):
            starts.append(index)
            node_count = len(row)
    return np.split(order, starts)


def compute_last_states(model: Any, rows: Sequence[NDArray]) -> Tensor:
    """Run a causal model on the prefix tree of `rows`.

    Args:
        model: A transformers model on the CPU, for which `supports_prefix_tree` is true.
        rows: The token ids of b rows. Only consecutive rows share nodes.

    Returns:
        [b, d] the final state of each row's last token.
    """
    shared_counts = count_shared_tokens(rows)
    ids = np.concatenate([row[count:] for row, count in zip(rows, shared_counts, strict=True)])
    positions = np.empty(len(ids), dtype=np.int64)
    mask = np.full((len(ids), len(ids)), np.finfo(np.float32).min, dtype=np.float32)
    path, last_nodes, node_count = np.zeros(0, dtype=np.int64), [], 0
    for row, count in zip(rows, shared_counts, strict=True):
        nodes = node_count + np.arange(len(row) - count)
        path, node_count = np.concatenate([path[:count], nodes]), node_count + len(nodes)
        positions[path] = np.arange(len(path))
        mask[np.ix_(nodes, path)] *= path > nodes[:, None]
        last_nodes.append(int(path[-1]))
    output = model(
        input_ids=torch.from_numpy(ids).long()[None],
        position_ids=torch.from_numpy(positions)[None],
        attention_mask=torch.from_numpy(mask)[None, None],
    )
    return output.last_hidden_state[0, last_nodes]


@torch.no_grad()
def supports_prefix_tree(model: Any) -> bool:
    """Return whether `compute_last_states` reproduces the states of separate rows for `model`."""
    if any(getattr(model.config, name, None) for name in ATTENTION_WINDOW_SETTINGS):
        return False
    rows = [np.array([2, 3, 4, 5, 2, 3, 3]), np.array([2, 3, 5, 4]), np.array([5, 4, 2])]
    expected = torch.stack(
        [
            model(input_ids=ids, attention_mask=torch.ones_like(ids)).last_hidden_state[0, -1]
            for ids in (torch.from_numpy(row)[None] for row in rows)
        ]
    )
    with suppress(Exception):  # an architecture can reject the mask or the positions in any way
        errors = (compute_last_states(model, rows) - expected).norm(dim=1)
        return bool((errors <= 2e-5 * expected.norm(dim=1)).all())
    return False
