"""Sampling of small factors of the Gram matrices of large Gaussian matrices."""

import math

import numpy as np

from w2s_torch.theory.measures import compute_gram_root
from w2s_torch.theory.spectrum import Array, transpose

MAX_EXACT_ROWS = 1024
"""`draw_labeled_factor` is exact up to this many rows, or 32 per label if that is more."""


def draw_bartlett_factor(
    rng: np.random.Generator, draw_count: int, row_count: int, column_count: int
) -> Array:
    """Sample Bartlett factors of a Wishart distribution.

    A factor has standard normals below the diagonal and √χ²(column_count − i) at entry (i, i).

    Args:
        rng: Random generator.
        draw_count: Number of factors.
        row_count: Number of rows of the standard normal matrix Z.
        column_count: Number of columns of Z.

    Returns:
        L [draw_count, row_count, min(row_count, column_count)] with LLᵀ distributed as ZZᵀ.
    """
    width = min(row_count, column_count)
    factor = np.zeros((draw_count, row_count, width))
    lower_mask = np.tri(row_count, width, -1, dtype=bool)
    factor[:, lower_mask] = rng.standard_normal((draw_count, int(lower_mask.sum())))
    i = np.arange(width)
    factor[:, i, i] = np.sqrt(rng.chisquare(float(column_count) - i, (draw_count, width)))
    return factor


def make_targets(scores: Array, target_type: str) -> Array:
    """Encode scores as least-squares targets.

    Args:
        scores: Scores [..., k].
        target_type: `scores` (unchanged), `signs`, or `onehot` (+1 at the argmax, otherwise −1).

    Returns:
        Targets [..., k].
    """
    if target_type == "scores":
        return scores
    return np.copysign(
        1.0, scores - scores.max(-1, keepdims=True) if target_type == "onehot" else scores
    )


def count_drawn_rows(row_count: int, k: int, target_type: str) -> int:
    """Count the rows that `draw_labeled_factor` samples explicitly.

    Args:
        row_count: Number of rows of the full problem.
        k: Number of outputs.
        target_type: `scores`, `signs` or `onehot`.

    Returns:
        A count from 0 to `row_count`.
    """
    return {"scores": 0, "signs": min(row_count, max(MAX_EXACT_ROWS, 32 * k)), "onehot": row_count}[
        target_type
    ]


def draw_labeled_factor(
    rng: np.random.Generator, mixing: Array, row_count: int, target_type: str
) -> Array:
    """Sample a factor of the joint Gram matrix of Gaussian features and their targets.

    Let G be standard normal [row_count, k] and M = [G, make_targets(G·mixing)]. For `signs` with
    many rows, the sum over rows is approximated: the deviation of a shorter sum from its mean is
    scaled by the square root of the length ratio, which preserves the mean and covariance.

    Args:
        rng: Random generator.
        mixing: Linear map from G to the scores [draws, k, k].
        row_count: Number of rows of G.
        target_type: `scores`, `signs` or `onehot`.

    Returns:
        R [draws, at most 2k, 2k] with RᵀR distributed as MᵀM.
    """
    draw_count, k, _ = mixing.shape
    if target_type == "scores":
        factor = transpose(draw_bartlett_factor(rng, draw_count, k, row_count))
        return np.concatenate([factor, factor @ mixing], -1)
    sampled_count = count_drawn_rows(row_count, k, target_type)
    gram = np.zeros((draw_count, 2 * k, 2 * k))
    for start in range(0, sampled_count, MAX_EXACT_ROWS):
        g = rng.standard_normal((draw_count, min(MAX_EXACT_ROWS, sampled_count - start), k))
        scores = g * mixing if k == 1 else g @ mixing
        joint = np.concatenate([transpose(g), transpose(make_targets(scores, target_type))], 1)
        gram += joint @ transpose(joint)
    if sampled_count < row_count:
        mean = _compute_sign_moments(mixing)
        gram = float(row_count) * mean + math.sqrt(row_count / sampled_count) * (
            gram - sampled_count * mean
        )
    return compute_gram_root(gram)


def _compute_sign_moments(mixing: Array) -> Array:
    """Compute E[(g, y)ᵀ(g, y)] for y = sign(g·mixing), by the arcsine law."""
    unit = mixing / np.linalg.norm(mixing, axis=1, keepdims=True)
    identity = np.broadcast_to(np.eye(mixing.shape[1]), mixing.shape)
    labels = np.where(identity, 1, 2 / np.pi * np.arcsin((transpose(unit) @ unit).clip(-1, 1)))
    cross = math.sqrt(2 / np.pi) * unit
    return np.block([[identity, cross], [transpose(cross), labels]])
