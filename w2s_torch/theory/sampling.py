"""Sampling of datasets from the Gaussian model, with full or compressed features.

A rotation-invariant learner depends on a level's columns only through their Gram matrix. Apart from
the label coordinates, a level can therefore be replaced by its Bartlett factor: row i has i
standard normals followed by √χ²(columns − i). The factor has at most as many columns as rows, and
the test error of a linear learner has the same distribution as with the full columns.
"""

import numpy as np
import torch
from torch import Tensor

from w2s_torch.data.module import GroundTruthLabels, Split, W2SData
from w2s_torch.data.rows import Rows
from w2s_torch.data.task import Task
from w2s_torch.theory.ensembles import SubsetEnsemble
from w2s_torch.theory.exact_evaluation import GaussianEvaluator
from w2s_torch.theory.spectrum import Spectrum
from w2s_torch.utils import memory


def draw_gaussian_data(
    ensemble: SubsetEnsemble, n: int, m: int, n_test: int, compress: bool, seed: int
) -> W2SData:
    """Sample clean, pool and test rows from an ensemble.

    For a fixed seed, a smaller pool is a prefix of a larger one.

    Args:
        ensemble: The Gaussian model.
        n: Number of clean rows.
        m: Number of pool rows.
        n_test: Number of test rows.
        compress: Whether to replace each level by its Bartlett factor, in float64. Valid only for
            rotation-invariant linear learners.
        seed: Random seed.

    Returns:
        The three splits with weak and strong features, and a `GaussianEvaluator`.

    Raises:
        InputError: If the ensemble is invalid at `n`, or the features do not fit in memory.
    """
    spectrum, train_count = ensemble.at(n), n + m
    label_widths = [part.shape[1] for part in spectrum.build_label_directions()]
    widths = [
        min(count, label_width + train_count) if compress else count
        for count, label_width in zip(spectrum.counts, label_widths, strict=True)
    ]
    dtype = np.dtype(np.float64 if compress else np.float32)
    _check_memory(spectrum, widths, train_count + n_test, dtype, compress)

    z = np.zeros((train_count + n_test, sum(widths)), dtype)
    blocks = np.split(z, np.cumsum(widths)[:-1], 1)
    for level, (block, count, label_width) in enumerate(
        zip(blocks, spectrum.counts, label_widths, strict=True)
    ):
        train_rng, test_rng = (np.random.default_rng([seed, level, part]) for part in range(2))
        for i, row in enumerate(block[:train_count]):
            normal_count = min(label_width + i, count) if compress else count
            row[:normal_count] = train_rng.standard_normal(normal_count)
            if normal_count < count:
                row[normal_count] = np.sqrt(train_rng.chisquare(float(count - normal_count)))
        for row in block[train_count:]:
            row[:] = test_rng.standard_normal(len(row))

    task, class_indices = _make_labels(spectrum, blocks)
    weak_scale, strong_scale = (
        np.repeat(np.sqrt(spectrum.get_eigenvalues(role)), widths) for role in ("weak", "strong")
    )
    weak = z.compress(weak_scale > 0, axis=1)
    weak[: n if spectrum.whitened else None] *= weak_scale[weak_scale > 0]
    z *= strong_scale

    clean, pool, test = (
        Split(strong=Rows(z[rows], keep_scales=True), weak=Rows(weak[rows], keep_scales=True))
        for rows in (slice(n), slice(n, train_count), slice(train_count, None))
    )
    sizes = {role: getattr(ensemble, role).at(n)._asdict() for role in ("weak", "strong")}
    return W2SData(
        task=task,
        clean=clean,
        pool=pool,
        test=test,
        clean_labels=class_indices[:n],
        ground_truth=GroundTruthLabels(
            pool=class_indices[n:train_count], test=class_indices[train_count:]
        ),
        exact_evaluator=GaussianEvaluator(
            ensemble, n, m, tuple(widths), compress, n_test > 0, seed
        ),
        metadata={**sizes, "k": spectrum.k, "compressed": compress, "columns": sum(widths)},
    )


def _make_labels(spectrum: Spectrum, blocks: list[np.ndarray]) -> tuple[Task, Tensor]:
    pairs = zip(blocks, spectrum.build_label_directions(), strict=True)
    scores = torch.from_numpy(sum(block[:, : part.shape[1]] @ part[0] for block, part in pairs))
    task = Task(tuple(range(max(spectrum.k, 2))), multilabel=spectrum.labels == "multilabel")
    return task, scores.argmax(1) if spectrum.labels == "multiclass" else task.predict_indices(
        scores
    )


def _check_memory(
    spectrum: Spectrum, widths: list[int], row_count: int, dtype: np.dtype, compress: bool
) -> None:
    weak_width = sum(
        width for width, level in zip(widths, spectrum.levels, strict=True) if level.weak
    )
    hint = (
        "Lower data.m or data.u; w2s-phase simulates any m."
        if compress
        else "Lower data.n or data.strong.p; or use mni, ridge, logistic or averaging for both "
        "learners, whose features are compressed."
    )
    byte_count = row_count * (sum(widths) + weak_width) * dtype.itemsize
    memory.require_memory(
        byte_count, f"{row_count:,} Gaussian rows of {sum(widths):,} columns", hint
    )
