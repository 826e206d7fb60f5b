"""The output directory of a Hydra job, with Hydra's own record among its outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from w2s_torch.cli.launch import get_output_directory, is_multirun, resolve_config
from w2s_torch.cli.settings import iter_leaves
from w2s_torch.utils.output_directory import OutputDirectory
from w2s_torch.utils.write_policy import WritePolicy

_COMPONENT_KEYS = ("data", "weak", "strong", "method", "study")


def create_policy(config: DictConfig, command: str) -> WritePolicy:
    """Return the policy of `command`. Each existing path that a component names is an input."""
    values = resolve_config(config)
    components = {key: node for key, node in values.items() if key in _COMPONENT_KEYS}
    texts = (str(value) for _, value in iter_leaves(components) if value)
    paths = (Path(text).expanduser() if text.startswith("~/") else Path(text) for text in texts)
    inputs = list(filter(Path.exists, paths))
    return WritePolicy(command, config.overwrite or _has_generated_directory(), inputs)


def _has_generated_directory() -> bool:
    """Return whether this is a sweep job whose directory is named by the digest of its config.

    The sweep owns such a directory, and replaces damaged results in it.
    """
    sweep = OmegaConf.to_container(HydraConfig.get().sweep)
    assert isinstance(sweep, dict)
    return is_multirun() and sweep["subdir"] == "${w2s.job_name:}"


@contextmanager
def open_job_outputs(config: DictConfig, command: str) -> Iterator[OutputDirectory]:
    """Open the running job's `OutputDirectory`, with `.hydra/` already staged.

    Hydra would write `.hydra/` before the job starts, over the record of an earlier run. It does
    so only if the user sets `hydra.output_subdir`.
    """
    hydra = HydraConfig.instance().cfg
    assert hydra is not None
    overrides = HydraConfig.get().overrides
    arguments = list(overrides.task)
    if config.get("pool_holdout") and not any("pool_holdout=" in item for item in arguments):
        arguments.append(f"pool_holdout={config.pool_holdout}")  # a sweeper's default
    records = {"config": config, "hydra": hydra, "overrides": OmegaConf.create(arguments)}
    if any(item.lstrip("+").startswith("hydra.output_subdir=") for item in overrides.hydra):
        records = {}
    with OutputDirectory(get_output_directory(), create_policy(config, command)) as outputs:
        outputs.check_names(f".hydra/{name}.yaml" for name in records)
        for name, record in records.items():
            path = outputs.staging / ".hydra" / f"{name}.yaml"
            path.parent.mkdir(exist_ok=True)
            path.write_text(OmegaConf.to_yaml(record), encoding="utf-8")
        yield outputs
