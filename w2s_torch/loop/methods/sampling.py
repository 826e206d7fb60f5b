"""Row sampling that gives the same result in every run and process."""

import math

import torch
from torch import Tensor


def make_permutation(row_count: int) -> Tensor:
    """Return a seeded random permutation of 0 … `row_count` − 1."""
    return torch.randperm(row_count, generator=torch.Generator().manual_seed(0))


def sample_indices(row_count: int, max_count: int) -> Tensor:
    """Return a sorted, seeded sample of at most `max_count` of 0 … `row_count` − 1."""
    return make_permutation(row_count)[:max_count].sort().values


def select_lowest(scores: Tensor, fraction: float, labels: Tensor | None = None) -> Tensor:
    """Select the rows with the lowest scores. Ties are broken at random.

    Args:
        scores: [n] scores.
        fraction: The fraction to select, rounded up.
        labels: [n] classes or [n, k] label sets, within each of which to select; or None.

    Returns:
        The sorted indices, on the CPU.
    """
    order = make_permutation(len(scores))
    order = order[scores.cpu()[order].argsort(stable=True)]
    strata = [order]
    if labels is not None:
        keys = labels.cpu().unique(dim=0, return_inverse=True)[1][order]
        strata = list(order[keys.argsort(stable=True)].split(keys.bincount().tolist()))
    selected = [rows[: max(1, math.ceil(round(fraction * len(rows), 6)))] for rows in strata]
    return torch.cat(selected).sort().values
