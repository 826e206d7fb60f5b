"""Covariance spectra of the weak and strong features, and their principal subspace overlap."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
lazy import torch
lazy from torch import Tensor

lazy from w2s_torch.data.rows import RawRows, Rows
lazy from w2s_torch.solvers import linalg
lazy from w2s_torch.utils import blas, devices

_MAX_SAMPLE_ROWS = 4096
_MAX_GRAM_SIZE = 1024
_MAX_FEATURES = 2**16
_MAX_REPORTED_EIGENVALUES = 64
_EXPLAINED_VARIANCE_RATIO = 0.9
_MIN_ROWS_PER_COMPONENT = 10


def describe_spectra(
    weak: Rows | None, strong: Rows, n: int, device: torch.device | None = None
) -> dict[str, Any] | None:
    """Summarize the covariance spectra of both feature sets on a common sample of rows.

    Features are skipped if they are raw inputs, or not a matrix with at most 65,536 columns.

    Args:
        weak: The teacher's features [rows, weak features], or None.
        strong: The student's features [rows, strong features].
        n: Number of clean rows, the base of the bi-level exponents.
        device: The device of the decompositions. Default: the CPU.

    Returns:
        The `spectrum` entry of `result.json`, or None if the strong features are skipped or
        constant.
    """
    if not _is_embedding(strong):
        return None
    features_by_role = {"strong": strong} | ({"weak": weak} if weak and _is_embedding(weak) else {})
    is_wide = any(features.shape[1] > _MAX_GRAM_SIZE for features in features_by_role.values())
    order = torch.randperm(len(strong), generator=torch.Generator().manual_seed(0))
    sample_indices = order[: _MAX_GRAM_SIZE if is_wide else _MAX_SAMPLE_ROWS].sort().values
    entry: dict[str, Any] = {
        "rows": len(sample_indices),
        "strong": None,
        "weak": None,
        "overlap": None,
    }
    bases = {}
    for role, features in features_by_role.items():
        values, basis = _compute_pca(features[sample_indices].to(device or devices.HOST))
        if len(values):
            entry[role] = _summarize_spectrum(values, features.shape[1], len(sample_indices), n)
            bases[role] = basis
    if len(bases) == 2:
        entry["overlap"] = _compute_overlap(bases["weak"], bases["strong"])
    return entry if entry["strong"] else None


def _is_embedding(rows: Rows) -> bool:
    if isinstance(rows, RawRows) or not isinstance(rows.source, Tensor):
        return False
    return len(rows.shape) == 2 and rows.shape[1] <= _MAX_FEATURES


def _compute_pca(x: Tensor) -> tuple[np.ndarray, Tensor]:
    """Return the positive covariance eigenvalues, descending, and an orthonormal basis.

    The basis [rows, rank] holds the fewest principal components that explain 90% of the variance,
    and at most one per ten rows.
    """
    x = x.double()
    x = x - x.mean(0)
    is_tall = len(x) > x.shape[1]
    values, vectors = linalg.decompose_symmetric(blas.compute_gram(x.T if is_tall else x))
    values = values[values > 0].flip(0)
    component_count = int((values.cumsum(0) < _EXPLAINED_VARIANCE_RATIO * values.sum()).sum()) + 1
    rank = min(component_count, len(values), max(len(x) // _MIN_ROWS_PER_COMPONENT, 1))
    basis = vectors.flip(1)[:, :rank]
    if is_tall:
        basis = blas.matmul(x, basis) / values[:rank].sqrt()
    return values.cpu().numpy() / max(len(x) - 1, 1), basis


def _summarize_spectrum(
    values: np.ndarray, feature_count: int, row_count: int, n: int
) -> dict[str, Any]:
    ranks = np.arange(1, len(values) + 1)
    if len(values) > _MAX_REPORTED_EIGENVALUES:
        ranks = np.unique(
            np.geomspace(1, len(values), _MAX_REPORTED_EIGENVALUES).round().astype(int)
        )
    dimension = feature_count if len(values) >= row_count - 1 else len(values)
    fit = fit_bilevel(values, dimension, n) if len(values) > 1 else None
    return {
        "features": feature_count,
        "ranks": ranks.tolist(),
        "eigenvalues": values[ranks - 1].tolist(),
        "effective_rank": float(values.sum() ** 2 / (values @ values)),
        "bilevel": fit,
        "bilevel_violations": find_domain_violations(fit),
    }


def fit_bilevel(values: np.ndarray, d: int, n: int) -> dict[str, Any]:
    """Fit the bi-level spectrum whose Gaussian is nearest in KL divergence to a given one.

    Each level is the mean of its eigenvalues, and the split s minimizes the sum of the log levels
    over all eigenvalues. The exponents satisfy d = n^p, a = n^−q and s = n^r, where a is the upper
    level's fraction of the variance.

    Args:
        values: Positive eigenvalues in descending order, at least two.
        d: Number of features. If it exceeds `len(values)`, the lower level's variance is
            distributed over d − s features.
        n: Base of the exponents.

    Returns:
        A dict with `s`, the levels `favoured` and `rest`, the exponents `p`, `q` and `r` (None if n
        ≤ 1), and `log_error`, the root mean square of log(eigenvalue/level).
    """
    upper_counts = np.arange(1, len(values))
    upper = values.cumsum()[:-1] / upper_counts
    lower = values[::-1].cumsum()[-2::-1] / upper_counts[::-1]
    best_index = int((upper_counts * np.log(upper) + upper_counts[::-1] * np.log(lower)).argmin())
    s = best_index + 1
    levels = np.repeat([upper[best_index], lower[best_index]], [s, len(values) - s])
    sizes = {"p": d, "q": values.sum() / values[:s].sum(), "r": s}
    return {
        "s": s,
        "favoured": float(upper[best_index]),
        "rest": float(values[s:].sum() / (d - s)),
        **{name: math.log(size, n) if n > 1 else None for name, size in sizes.items()},
        "log_error": float(np.sqrt(np.mean(np.log(values / levels) ** 2))),
    }


def find_domain_violations(fit: Mapping[str, Any] | None) -> list[str]:
    """List the conditions of `theory.BiLevel` that the `p`, `q` and `r` of `fit` violate.

    Args:
        fit: The output of `fit_bilevel`, or None.

    Returns:
        The violated conditions; empty if `fit` has no exponents.
    """
    if not fit or fit.get("p") is None:
        return []
    p, q, r = (fit[name] for name in "pqr")
    conditions = {"p > 1": p > 1, "q > 0": q > 0, "0 ≤ r < 1": 0 <= r < 1, "q + r ≤ p": q + r <= p}
    return [condition for condition, holds in conditions.items() if not holds]


def _compute_overlap(weak: Tensor, strong: Tensor) -> dict[str, Any]:
    """Compute |weakᵀ·strong|² (Dong et al., 2025) and its ratio to the maximum possible value."""
    value, ranks = float((weak.T @ strong).square().sum()), (weak.shape[1], strong.shape[1])
    return {
        "value": value,
        "share": value / min(ranks),
        "chance": max(ranks) / (len(weak) - 1),
        "weak_rank": ranks[0],
        "strong_rank": ranks[1],
    }
