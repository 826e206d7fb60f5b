"""Copies of a run's features on its device, so that no fit or scoring pass transfers them again."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from w2s_torch.data.choices import Choices
from w2s_torch.data.module import Split, W2SData
from w2s_torch.data.rows import RawRows, Rows
from w2s_torch.utils import memory


def transfer_data(data: W2SData, device: torch.device) -> W2SData:
    """Apply `transfer_split` to every split of `data`. The labels stay on the host.

    Args:
        data: The splits, which are not modified.
        device: The run's `FitRunner.data_device`.

    Returns:
        A copy of `data` with the transferred splits.
    """
    return replace(
        data,
        pool=transfer_split(data.pool, device),
        clean=transfer_split(data.clean, device),
        test=transfer_split(data.test, device),
    )


def transfer_split(split: Split, device: torch.device) -> Split:
    """Copy each view of `split` to `device` if it takes at most a quarter of the free memory.

    A larger view, a dict of arrays and raw inputs are left to be read a batch at a time.

    Args:
        split: The rows, which are not modified.
        device: The run's `FitRunner.data_device`.

    Returns:
        The split with the copied views; `split` itself if none was copied.
    """
    strong = _transfer_rows(split.strong, device)
    weak = None if split.weak is None else _transfer_rows(split.weak, device)
    is_unchanged = strong is split.strong and weak is split.weak
    return split if is_unchanged else replace(split, strong=strong, weak=weak)


def _transfer_rows(rows: Rows, device: torch.device) -> Rows:
    if isinstance(rows, Choices):
        flat = _transfer_rows(rows.flat, device)
        return rows if flat is rows.flat else Choices.from_flat(flat, rows.layout)
    if isinstance(rows, RawRows) or not isinstance(rows.source, Tensor) or rows.device == device:
        return rows
    if not memory.can_cache(math.prod(rows.shape) * rows.dtype.itemsize, device):
        return rows
    is_dense = 2 * len(rows) >= len(rows.source)  # the device then gathers faster than the host
    selection = Rows(rows.source.to(device), rows.index) if is_dense else rows
    return Rows(selection[:].to(device), keep_scales=rows.keep_scales)
