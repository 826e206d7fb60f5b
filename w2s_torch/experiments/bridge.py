"""`experiment=bridge`: runs that share a teacher and a pool, and differ in the student's head."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from w2s_torch import Learner, Result, W2SData, weak_to_strong
from w2s_torch.learners.trainer import drop_gradient_settings


def compare_heads(
    weak: Learner | None, students: Mapping[str, tuple[W2SData, Learner]], **options: Any
) -> dict[str, Result]:
    """Run `weak_to_strong` once for each student.

    Args:
        weak: The teacher's learner, or None if the data has a teacher's outputs.
        students: By name, the data and the student. The data differ only in their strong view,
            such as pooled features for a probe and activations for a finetuned block.
        **options: Further arguments of `weak_to_strong`. A run without gradient descent does not
            receive the trainer settings that only gradient descent uses.

    Returns:
        The result of each student, by name.
    """
    results, method = {}, options.get("method")
    for name, (data, strong) in students.items():
        learners = (weak, *(method.get_learners(strong) if method else [strong]))
        uses_gradients = any(getattr(item, "is_gradient_trained", False) for item in learners)
        run_options = options if uses_gradients else drop_gradient_settings(options)
        results[name] = weak_to_strong(data, weak, strong, **run_options)
    return results


def tabulate_heads(results: Mapping[str, Result]) -> pd.DataFrame:
    """Return a row for each result: each arm's accuracy, `pgr`, `pgr_low` and `pgr_high`."""
    records = []
    for name, result in results.items():
        low, high = result.pgr_interval or (None, None)
        records.append(
            {"head": name, **result.accuracy, "pgr": result.pgr, "pgr_low": low, "pgr_high": high}
        )
    return pd.DataFrame(records).set_index("head").astype(float)
