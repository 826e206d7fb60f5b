"""The ranking of weak labels as columns of the predictions table, and as a table to review."""

import os
import warnings

import pyarrow as pa
import pyarrow.compute as pc

from w2s_torch.data.io.arrow_columns import make_label_column
from w2s_torch.data.module import W2SData
from w2s_torch.evaluation.predictions import Predictions
from w2s_torch.loop.label_errors import score_label_errors
from w2s_torch.utils.errors import InputError


def make_review_columns(data: W2SData, teacher: Predictions) -> dict[str, pa.Array]:
    """Compute the pool's `error_score` and `suggested` columns.

    Args:
        data: The splits. No true label is read.
        teacher: The teacher's predictions for the m pool rows.

    Returns:
        The two [m] columns, null where the teacher abstains; none if `score_label_errors` does not
        apply to the pool, or, with a warning, if it does not fit in memory.
    """
    try:
        scores = score_label_errors(data.pool.strong, teacher)
    except InputError as error:  # the run's other outputs must still be saved
        warnings.warn(f"The weak labels are not ranked: {error}", stacklevel=2)
        return {}
    if scores is None:
        return {}
    return {
        "error_score": pa.array(scores.error_scores.numpy(), from_pandas=True),
        "suggested": make_label_column(data.task, scores.suggested_indices),
    }


def build_review_table(data: W2SData, predictions: pa.Table) -> pa.Table | None:
    """Select the pool rows whose suggested label differs from their weak label.

    Args:
        data: The splits, for their texts or image paths.
        predictions: The predictions table.

    Returns:
        The columns `row`, `id` and `input` if the data has them, `weak`, `suggested` and
        `error_score`, by descending score; None if `predictions` has no scores.
    """
    if "error_score" not in predictions.column_names:
        return None
    table = predictions.filter(pc.field("suggested").is_valid())
    weak, suggested = (
        table[name].to_numpy()
        if not data.task.multilabel
        else pc.list_flatten(table[name]).to_numpy()
        for name in ("weak", "suggested")
    )
    table = table.filter((weak != suggested).reshape(len(table), -1).any(1))
    table = table.sort_by([("error_score", "descending")])
    columns = {name: table[name] for name in ("row", "id") if name in table.column_names}
    if data.raw_inputs is not None and isinstance(data.raw_inputs[0], str | os.PathLike):
        inputs = (str(data.raw_inputs[row]) for row in table["row"].to_pylist())
        texts = [text.encode(errors="replace").decode() for text in inputs]  # no lone surrogates
        columns["input"] = pa.array(texts, pa.large_string())
    return pa.table(columns | {name: table[name] for name in ("weak", "suggested", "error_score")})
