"""The keys that the user's own config files, under `--config-dir`, set."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import OmegaConf

from w2s_torch.cli.settings import iter_leaves

_USER_PROVIDER = "command-line"


def find_user_keys(unresolved: Mapping[str, Any]) -> dict[str, str]:
    """Return the file of each dotted key that the running job takes from `--config-dir`.

    A value that another file or an override replaces is omitted, and so is an interpolation.

    Args:
        unresolved: The job's settings before interpolation.
    """
    hydra = HydraConfig.get()
    if not any(source.provider == _USER_PROVIDER for source in hydra.runtime.config_sources):
        return {}
    loader, values = GlobalHydra.instance().config_loader(), dict(iter_leaves(unresolved))
    overrides = [*hydra.overrides.hydra, *hydra.overrides.task]
    files = {}
    for entry in loader.compute_defaults_list(
        hydra.job.config_name, overrides, RunMode.RUN
    ).defaults:
        name = entry.config_path
        source = next((item for item in loader.get_sources() if item.is_config(name)), None)
        if source is not None and source.provider == _USER_PROVIDER:
            content = OmegaConf.to_container(source.load_config(name).config)
            for key, value in iter_leaves(content, entry.package):
                if values.get(key) == value and "${" not in str(value):
                    files[key] = str(Path(source.path, f"{name.removesuffix('.yaml')}.yaml"))
    return files
