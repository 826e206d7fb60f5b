"""The two uses of Lightning's undocumented structures: its data source and its loop counters.

A learner's own `fit`, resuming included, works without either.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from lightning import Trainer

from w2s_torch.learners.batches import BatchLoader
from w2s_torch.utils.errors import InputError

_DATA_SOURCE_ATTRIBUTE = "_data_source"
_COUNTER_KEYS = ("epoch_progress", "epoch_loop.batch_progress", "epoch_loop.state_dict")


def take_train_loader(trainer: Trainer) -> Any:
    """Return the loader given to `trainer.fit`, and make the module's own hook replace it.

    Call it no later than the `setup` hook.

    Raises:
        InputError: This version of Lightning keeps its loader in another way.
    """
    source: Any = getattr(trainer.fit_loop, _DATA_SOURCE_ATTRIBUTE, None)
    if not all(hasattr(source, name) for name in ("dataloader", "instance", "name")):
        raise InputError(
            "A learner cannot read the loader of this Lightning version's Trainer. "
            "Pass the Trainer's settings to the learner's fit(x, y, **settings)."
        )
    loader = source.dataloader()
    source.instance, source.name = trainer.lightning_module, "train_dataloader"
    return loader


@dataclass(eq=False)
class _UnsizedLoader:
    """Hides a loader's length, so that Lightning finds an epoch's last batch by prefetching."""

    loader: BatchLoader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)


def align_loop_progress(
    trainer: Trainer, checkpoint: dict[str, Any], loader: BatchLoader
) -> Iterable[Any]:
    """Set a checkpoint's epoch and batch counters to the position after the last update.

    Lightning counts an epoch that `max_steps` or a callback ended as complete, and counts the
    batches of an unfinished update, whose gradients are not saved. If the counters have an
    unknown layout, they restart at zero and `trainer` runs the remaining epochs.

    Returns:
        The loader that `trainer` must iterate over.
    """
    epoch, update_index = divmod(loader.update_count, loader.updates_per_epoch)
    progress = checkpoint.get("loops", {}).get("fit_loop", {})
    if not all(key in progress for key in _COUNTER_KEYS):
        checkpoint.pop("loops", None)
        checkpoint["epoch"] = 0
        trainer.fit_loop.max_epochs = max((trainer.max_epochs or 0) - epoch, 0)
        return _UnsizedLoader(loader)
    batch_index = update_index * loader.batches_per_update
    started_epoch_count = epoch + (update_index > 0)
    epochs = {"ready": started_epoch_count, "started": started_epoch_count}
    epochs |= {"processed": epoch, "completed": epoch}
    progress["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    progress["epoch_loop.batch_progress"] = {
        "total": dict.fromkeys(epochs, epoch * len(loader) + batch_index),
        "current": dict.fromkeys(epochs, batch_index),
        "is_last_batch": False,
    }
    progress["epoch_loop.state_dict"]["_batches_that_stepped"] = loader.update_count
    return loader
