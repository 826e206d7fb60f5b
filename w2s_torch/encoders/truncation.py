"""Detection and reporting of truncated texts."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from numpy.typing import NDArray

from w2s_torch.utils.errors import InputError

_MAX_COLLISION_FRACTION = 0.1


class TokenStatistics(NamedTuple):
    """How a model's view tokenizes each row.

    Attributes:
        token_counts: [rows], the length of the model's input.
        truncation_lengths: [rows], the `max_length` that truncated the row, or 0.
        token_digests: [rows, k], equal for rows with the same tokens.
    """

    token_counts: NDArray
    truncation_lengths: NDArray
    token_digests: NDArray


def report_truncation(
    statistics: TokenStatistics, text_digests: Sequence[bytes], key: str, has_truncation_side: bool
) -> tuple[str, ...]:
    """Count the truncated rows, and check that distinct texts remain distinct.

    Args:
        statistics: The token statistics of n rows.
        text_digests: The n content digests of the untruncated texts.
        key: The config key of the encoder, such as `data.strong`, for messages.
        has_truncation_side: Whether the setting `truncation_side` applies, and can be suggested.

    Returns:
        One note for the user, or an empty tuple if no row is truncated.

    Raises:
        InputError: Truncation gives over 10% of the distinct texts the tokens of another text.
    """
    _, truncation_lengths, token_digests = statistics
    is_truncated = truncation_lengths > 0
    if not is_truncated.any():
        return ()
    texts_by_tokens = defaultdict(set)
    for tokens, text in zip(token_digests, text_digests, strict=True):
        texts_by_tokens[tokens.tobytes()].add(text)
    groups = (texts_by_tokens[k] for k in {row.tobytes() for row in token_digests[is_truncated]})
    collision_count = sum(len(texts) for texts in groups if len(texts) > 1)
    distinct_count = len(set(text_digests))
    limit = f"{key}.max_length={truncation_lengths.max()}"
    hint = f"Increase {key}.max_length if the model allows it" + (
        f", or choose the part to keep: {key}.truncation_side=left keeps the end of each text, "
        "and right keeps the start."
        if has_truncation_side
        else "."
    )
    if collision_count > _MAX_COLLISION_FRACTION * distinct_count:
        raise InputError(
            f"Truncation to {limit} tokens makes {collision_count:,} of the {distinct_count:,} "
            f"distinct texts identical to another. {hint}"
        )
    count = f"{is_truncated.sum():,} of the {len(is_truncated):,} texts"
    return (f"{count} are truncated to {limit} tokens. {hint}",)
