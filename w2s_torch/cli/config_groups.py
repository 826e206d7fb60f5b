"""The config groups `weak` and `strong`, whose options are every solver and every learner."""

from importlib.resources import files

from hydra.core.config_store import ConfigStore

from w2s_torch.cli.launch import CONFIG_PACKAGE


def register_learners() -> None:
    """Register conf/solver/X.yaml as a linear probe, and conf/learner/X.yaml, as option X.

    `weak=same` gives the teacher the student's learner and settings.
    """
    probe = {"_target_": "w2s_torch.LinearProbe", "bias": "${bias}"}
    options = {
        name: {"defaults": [{"/solver": name}, "_self_"], **probe}
        for name in _list_options("solver")
    }
    options |= {
        name: {"defaults": [f"/learner/{name}@_here_"]} for name in _list_options("learner")
    }
    for role in ("weak", "strong"):
        for name, node in options.items():
            ConfigStore.instance().store(name, node, group=role)
    auto = {"_target_": "w2s_torch.loop.Auto", "use_clean": "select"}
    ConfigStore.instance().store("auto", auto, group="strong")
    ConfigStore.instance().store("same", {"weak": "${strong}"}, group="weak", package="_global_")


def _list_options(group: str) -> list[str]:
    return [path.name.removesuffix(".yaml") for path in (files(CONFIG_PACKAGE) / group).iterdir()]
