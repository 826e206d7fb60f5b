"""Selection of the rows on which the student and the teacher disagree."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

lazy from w2s_torch.data.module import W2SData
lazy from w2s_torch.encoders import Images


def select_disagreements(predictions: pa.Table) -> pa.Table:
    """Select the test and pool rows on which the student's label differs from the teacher's.

    Args:
        predictions: Predictions table with columns `split`, `weak` and `student`. Rows without a
            teacher label are excluded.

    Returns:
        The test rows, then the pool rows. Each split is shuffled with a fixed seed, so that its
        first rows are a random sample even if the input is sorted.
    """
    table = predictions.filter((pc.field("split") != "clean") & pc.field("weak").is_valid())
    weak, student = table["weak"], table["student"]
    if pa.types.is_large_list(weak.type) and len(table):
        differs = pc.not_equal(pc.list_flatten(weak), pc.list_flatten(student)).to_numpy()
        table = table.filter(differs.reshape(len(table), -1).any(1))
    elif len(table):
        table = table.filter(pc.not_equal(weak, student))
    shuffled = table.take(np.random.default_rng(0).permutation(len(table)))
    return shuffled.sort_by([("split", "descending")])


def get_raw_input(data: W2SData, row_index: int, max_size: tuple[int, int]) -> Any:
    """Return the raw text or image of one row.

    Args:
        data: Dataset that has raw inputs.
        row_index: Index into the raw inputs.
        max_size: Maximum image width and height, in pixels.

    Returns:
        A string, or a PIL image downscaled to fit `max_size`.
    """
    assert data.raw_inputs is not None
    if isinstance(item := data.raw_inputs[row_index], str):
        return item
    image = Images(data.raw_inputs[row_index : row_index + 1]).open_image(0)
    image.thumbnail(max_size)
    return image
