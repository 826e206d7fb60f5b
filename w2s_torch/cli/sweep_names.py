"""OmegaConf resolvers that name the directories of a sweep and of its jobs reproducibly."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf
lazy from joblib import cpu_count

from w2s_torch.cli import ladder
from w2s_torch.utils import cluster
from w2s_torch.utils.hashing import compute_digest

_IGNORED_KEYS = ("hydra", "launcher", "overwrite")


def register_resolvers() -> None:
    """Register the resolvers that the files in conf/ use."""
    resolvers: dict[str, Any] = {
        "sweep_name": _get_sweep_name,
        "job_name": _get_job_name,
        "if_primary": _select_by_rank,
        "parallel_job_count": _get_parallel_job_count,
        "model_pairs": ladder.format_model_pairs,
        "double_rate": ladder.double_rate,
    }
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(f"w2s.{name}", resolver, replace=True)


def find_swept_keys(config: DictConfig) -> list[str]:
    """Return the sorted keys that take several values in the sweep of `config`."""
    overrides = _parse_sweep_overrides(config)
    return sorted({item.key_or_group for item in overrides if item.is_sweep_override()})


def select_swept_overrides(overrides: Iterable[str], swept_keys: list[str]) -> list[str]:
    """Return those of a job's `overrides` that set one of `swept_keys`, without a + prefix."""
    lines = (line.lstrip("+") for line in overrides)
    return [line for line in lines if re.split("[=@]", line)[0] in swept_keys]


def compute_config_digest(config: DictConfig, *, resolve: bool) -> str:
    """Return a digest of the settings that identify a job."""
    settings = OmegaConf.to_container(config, resolve=resolve)
    assert isinstance(settings, dict)
    if "pair" in (settings.get("study") or {}):  # a ladder's job is independent of its other models
        settings["study"].pop("models", None)
    return compute_digest(
        {name: value for name, value in settings.items() if name not in _IGNORED_KEYS}
    )


def _get_sweep_name(*, _root_: DictConfig) -> str:
    """Join the data or experiment, the swept keys, and a digest of the overrides."""
    overrides = [
        item for item in _parse_sweep_overrides(_root_) if item.key_or_group not in _IGNORED_KEYS
    ]
    choices = [
        item.get_value_element_as_str()
        for item in overrides
        if item.key_or_group in ("data", "experiment") and not item.is_sweep_override()
    ]
    digest = compute_digest(sorted(str(item.input_line) for item in overrides))[:8]
    return _format_name([*sorted(choices), *find_swept_keys(_root_)], digest)


def _get_job_name(*, _root_: DictConfig) -> str:
    """Join the swept values and the config's digest, unless a directory has that digest."""
    digest = compute_config_digest(_root_, resolve=False)[:12]
    for existing_directory in Path(_root_.hydra.sweep.dir).glob(f"*{digest}"):
        return existing_directory.name
    overrides = select_swept_overrides(_root_.hydra.overrides.task, find_swept_keys(_root_))
    return _format_name(map(_shorten_model_pair, overrides), digest)


def _shorten_model_pair(override: str) -> str:
    """Keep only the last component of each name in a ladder's pair. Other overrides are kept."""
    key, _, value = override.partition("=")
    return re.sub(r"[^,]*/(?=\w)", "", value) if key == ladder.PAIR_KEY else override


def _select_by_rank(primary_value: Any, other_value: Any, *, _root_: DictConfig) -> Any:
    """Return `primary_value` in the process of rank 0, and `other_value` in any other."""
    return other_value if cluster.is_secondary_rank(_root_.get("trainer") or {}) else primary_value


def _get_parallel_job_count(devices: Any) -> int:
    """Return the largest number of concurrent jobs at which each process has a core."""
    return max(cpu_count() // devices, 1) if isinstance(devices, int) and devices > 0 else 1


def _parse_sweep_overrides(config: DictConfig) -> list[Override]:
    """Return the whole sweep's overrides, from the config's cache, which Hydra copies to jobs."""
    params = config.hydra.sweeper.get("params") or {}
    lines = [*(f"{key}={values}" for key, values in params.items()), *config.hydra.overrides.task]
    cached_lines = OmegaConf.get_cache(config)["w2s"].setdefault("overrides", lines)
    return OverridesParser.create().parse_overrides(cached_lines)


def _format_name(parts: Iterable[str], digest: str) -> str:
    """Keep only characters that no shell, file system or override treats specially."""
    text = "_".join(re.sub(r"[^A-Za-z0-9._]+", "-", part).strip("-.")[:40] for part in parts)
    return f"{text[:100]}_{digest}".lstrip("_")
