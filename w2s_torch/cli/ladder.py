"""The model ladder: the pairs of `study.models`, each of which is one job of a sweep."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig

from w2s_torch.cli.settings import Settings
from w2s_torch.utils.errors import InputError

PAIR_KEY = "study.pair"


def check_models(config: DictConfig) -> None:
    """Raise `InputError` if `config` has a `study.models` that is not a list of distinct names."""
    if "models" not in (study := config.get("study") or {}) or "_target_" in study:
        return
    models = study["models"]
    is_list = isinstance(models, Sequence) and not isinstance(models, str)
    if not (is_list and models and all(isinstance(name, str) and name for name in models)):
        raise InputError(
            f"study.models={models} must be a list of model names, from the weakest to the "
            "strongest, such as 'study.models=[distilbert/distilgpt2,openai-community/gpt2]'."
        )
    if len(set(models)) < len(models):
        raise InputError(f"study.models={models} names a model twice. List each model once.")


def format_model_pairs(models: Sequence[str]) -> str:
    """Format every [weak, strong] pair with weak ≤ strong as the value of a sweep override.

    The pairs of equal models come first, so that parallel jobs start on different true-label fits.

    Examples:
        >>> print(format_model_pairs(["a", "b"]))
        ['a','a'],['b','b'],['a','b']
    """
    names = [QuotedString(name, Quote.single).with_quotes() for name in models]
    return ",".join(
        f"[{weak},{strong}]"
        for distance in range(len(names))
        for weak, strong in zip(names, names[distance:], strict=False)
    )


def format_pair_override(override: str) -> str:
    """Shorten the override of a ladder's pair for display. Other overrides are unchanged.

    Examples:
        >>> format_pair_override("study.pair=['org/small','org/large']")
        'small -> large'
    """
    if not override.startswith(f"{PAIR_KEY}=["):
        return override
    names: Any = OverridesParser.create().parse_override(override).value()
    return " -> ".join(PurePath(str(name)).name for name in names)


def read_pair(settings: Settings) -> None:
    """Record the use of a ladder's settings.

    Raises:
        InputError: The user set a model name that the ladder supplies.
    """
    for key in ("data.weak.name", "data.strong.name"):
        if key in settings.given_keys:
            raise InputError(f"{key} conflicts with the ladder. List the models in study.models.")
    for key in ("study.models", PAIR_KEY):
        settings.read(key)


def select_model_value(key: str, values: Any, model_name: str) -> Any:
    """Return a model's entry if `values` is a mapping by model, and otherwise `values` itself.

    Args:
        key: The dotted key of `values`, for messages.
        values: A value, or values by full name, by the name's last component, and as `default`.
        model_name: The model's name or directory.

    Raises:
        InputError: The mapping has neither an entry for the model nor a default.
    """
    if not isinstance(values, Mapping):
        return values
    for name in (model_name, PurePath(model_name).name, "default"):
        if name in values:
            return values[name]
    raise InputError(f"{key} has no entry for {model_name}. Add one, or an entry named default.")


def double_rate(rate: Any) -> Any:
    """Return twice a learning rate, or twice each rate of a mapping. Other values give None."""
    if isinstance(rate, Mapping):
        return {name: double_rate(value) for name, value in rate.items()}
    return 2 * rate if isinstance(rate, int | float) else None
