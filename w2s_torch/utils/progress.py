"""Progress bars for long loops on a terminal."""

import os
from collections.abc import Iterable

from tqdm.std import TqdmDefaultWriteLock, tqdm


class _ProgressBar(tqdm):
    """Uses a thread lock: tqdm's process lock stays held if a fork is killed while it draws."""

    _lock = TqdmDefaultWriteLock.th_lock


def track_progress[T](
    items: Iterable[T], description: str, total: int | None = None
) -> Iterable[T]:
    """Show a progress bar after one second of iteration, on a terminal and on rank 0 only.

    Args:
        items: The values to iterate over.
        description: The label of the bar.
        total: The number of items, if `items` has no length.

    Returns:
        An iterable over `items`.
    """
    disable = None if os.environ.get("RANK", "0") == "0" else True
    return _ProgressBar(items, desc=description, total=total, delay=1, leave=False, disable=disable)
