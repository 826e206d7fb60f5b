"""The settings and resources of one `w2s` job, and its execution in one or several processes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from w2s_torch.cli.settings import Settings
from w2s_torch.reporting.loggers import Logger
from w2s_torch.sweeps.fit_cache import FitCache
from w2s_torch.utils import launcher
from w2s_torch.utils.distributed import SINGLE_PROCESS
from w2s_torch.utils.hashing import compute_digest
from w2s_torch.utils.output_directory import OutputDirectory


class _LocalArguments(dict[str, Any]):
    """Keyword arguments that a worker process does not receive: its copy is empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


@dataclass(frozen=True)
class Job:
    """One composed config of `w2s`. An experiment's `study._target_` is called with it.

    Attributes:
        settings: The resolved config.
        outputs: The output directory. Files are written below `outputs.staging`.
        tracker: Receives the training curves. None in a process that writes nothing.
        fit_cache: The sweep's fits and checkpoints. None outside a sweep, and in such a process.
    """

    settings: Settings
    outputs: OutputDirectory
    tracker: Logger | None = None
    fit_cache: FitCache | None = None

    def launch[T](self, compute: Callable[..., T], trainer: Mapping[str, Any]) -> T:
        """Call `compute(settings, group=..., **options)` in each process that `trainer` requests.

        Args:
            compute: A picklable function. Its `options` are one device's trainer settings and, in
                this process only, `tracker` and `fit_cache`.
            trainer: The keyword arguments of Lightning's `Trainer`.

        Returns:
            The return value of `compute` in this process.
        """
        local_arguments = _LocalArguments(tracker=self.tracker, fit_cache=self.fit_cache)
        call = partial(_call_with_arguments, partial(compute, self.settings), local_arguments)
        if launcher.is_distributed(trainer):
            return launcher.launch(call, trainer, compute_digest(self.settings.values))
        return call(group=SINGLE_PROCESS, **trainer)


def _call_with_arguments[T](
    function: Callable[..., T], arguments: Mapping[str, Any], /, **options: Any
) -> T:
    return function(**arguments, **options)
