"""Values derived from a `RunSummary`: flat metrics, error rates, curves and model names."""

from collections.abc import Mapping
from typing import Any

from w2s_torch.evaluation.summary import Curve, RunSummary

_NON_METRIC_KEYS = ("format", "config", "arms", "curves", "task", "reasons", "versions", "data")
_PENALTY_REPORT_KEYS = {"penalties": "held_out_losses", "alphas": "left_out_errors"}


def flatten_mapping(tree: Mapping[str, Any], separator: str = ".") -> dict[str, Any]:
    """Flatten nested mappings, joining their keys with `separator`.

    Examples:
        >>> flatten_mapping({"a": {"b": 1}})
        {'a.b': 1}
    """
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            nested = flatten_mapping(value, separator)
            flat |= {f"{key}{separator}{name}": item for name, item in nested.items()}
        else:
            flat[key] = value
    return flat


def flatten_scalars(tree: Mapping[str, Any], separator: str = ".") -> dict[str, Any]:
    """Return the numbers, booleans and strings of `flatten_mapping(tree, separator)`."""
    items = flatten_mapping(tree, separator).items()
    return {key: value for key, value in items if isinstance(value, int | float | str)}


def flatten_metrics(summary: RunSummary, separator: str = ".") -> dict[str, Any]:
    """Collect every scalar that a run measured or predicted.

    Args:
        summary: The run's summary.
        separator: Joins nested keys, as in `accuracy.student`.

    Returns:
        The scalars by key. The interval of `gain`, `pgr` or `auc_pgr` gives `*_low` and `*_high`.
    """
    tree = {key: value for key, value in summary.items() if key not in _NON_METRIC_KEYS}
    for key in ("gain", "pgr", "auc_pgr"):
        tree[f"{key}_low"], tree[f"{key}_high"] = tree.get(f"{key}_interval") or (None, None)
    return flatten_scalars(tree, separator)


def compute_error_rates(summary: RunSummary) -> dict[str, float] | None:
    """Convert a run's error counts to fractions of the scored labels.

    The number of scored labels N follows from the two arms' accuracies:
    (2·copied + fixed + added)/N = (1 − weak) + (1 − student).

    Args:
        summary: The run's summary.

    Returns:
        The `fixed`, `copied` and `added` rates, or None if teacher or student was not scored.
    """
    errors, weak, student = summary.errors, summary.accuracy["weak"], summary.accuracy["student"]
    if errors is None or weak is None or student is None:
        return None
    error_count = 2 * errors.copied + errors.fixed + errors.added
    scale = 1.0 if summary.exact else (2 - weak - student) / max(error_count, 1)
    counts = {"fixed": errors.fixed, "copied": errors.copied, "added": errors.added}
    return {kind: count * scale for kind, count in counts.items()}


def extract_penalty_curves(summary: RunSummary) -> dict[str, Curve]:
    """Extract the penalty search of each arm that evaluated several penalties.

    Args:
        summary: The run's summary.

    Returns:
        By arm, points with `penalty` and `held_out_loss`, in increasing order of penalty.
    """
    return {
        name: [
            {"penalty": penalty, "held_out_loss": loss}
            for penalty, loss in sorted(zip(arm.report[x_key], arm.report[y_key], strict=True))
        ]
        for name, arm in summary.arms.items()
        for x_key, y_key in _PENALTY_REPORT_KEYS.items()
        if len(arm.report.get(x_key, ())) > 1
    }


def get_model_name(summary: RunSummary, role: str) -> str:
    """Return the name of the model that a run used in one role.

    Args:
        summary: The run's summary.
        role: `weak` or `strong`.

    Returns:
        `data.ROLE.name` of the config; if that is unset, the name that the source resolved; and
        "default" if the source has no named models.
    """
    configured_name = flatten_mapping(summary.config or {}).get(f"data.{role}.name")
    resolved_name = flatten_mapping(summary.data).get(f"views.{role}.name")
    return str(configured_name or resolved_name or "default")
