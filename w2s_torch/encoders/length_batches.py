"""Partition of tokenized rows into batches of similar length."""

import numpy as np
from numpy.typing import NDArray


def make_length_batches(
    lengths: NDArray, max_tokens: int, batch_cost: int, max_padded_length: int
) -> list[NDArray]:
    """Partition rows so that tokens + padding + `batch_cost` · batches is minimal.

    The minimum is over groups of consecutive lengths, and is found by dynamic programming.

    Args:
        lengths: [n], the token count of each row.
        max_tokens: The token limit of a batch of several rows, including its padding.
        batch_cost: The fixed cost of one forward pass, in tokens.
        max_padded_length: No row is padded beyond this length. 0 disables padding.

    Returns:
        The row indices of each batch, longest rows first.

    Examples:
        >>> [batch.tolist() for batch in make_length_batches(np.array([5, 40, 4]), 100, 8, 512)]
        [[1], [0, 2]]
    """
    order = np.argsort(-lengths, kind="stable")
    negated_widths, counts = np.unique(-lengths, return_counts=True)
    widths, offsets = -negated_widths, np.r_[0, counts.cumsum()]
    batch_sizes = np.maximum(max_tokens // widths, 1)
    first_paddable = int((widths > max_padded_length).sum())
    costs, group_starts = np.zeros(len(offsets)), [0]
    for end in range(1, len(offsets)):
        starts = np.arange(min(first_paddable, end - 1), end)
        row_counts = offsets[end] - offsets[starts]
        batch_counts = np.ceil(row_counts / batch_sizes[starts])
        totals = costs[starts] + row_counts * widths[starts] + batch_cost * batch_counts
        costs[end] = totals.min()
        group_starts.append(int(starts[totals.argmin()]))
    batches: list[NDArray] = []
    end = len(widths)
    while end:
        start = group_starts[end]
        rows = order[offsets[start] : offsets[end]]
        batches[:0] = np.array_split(rows, -(-len(rows) // batch_sizes[start]))
        end = start
    return batches
