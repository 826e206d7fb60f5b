"""Reference implementation of the Gaussian model, with all d columns and no compression."""

import numpy as np
from scipy.linalg import sqrtm
from scipy.stats import ks_2samp

from w2s_torch.theory import BiLevel, SubsetEnsemble


def make_ensemble(strong, weak, **options):
    return SubsetEnsemble(BiLevel(*strong), BiLevel(*weak), **options)


REFERENCE_ENSEMBLE = make_ensemble((2, 0.6, 0.6), (1.4, 0.9, 0.5))


def build_columns(ensemble, n):
    """Return the strong and weak standard deviations [d], and the label directions [d, k]."""

    def compute_sizes(level):
        d, s, a = int(n**level.p + 1e-9), int(n**level.r + 1e-9), n**-level.q
        return d, s, a * d / s, (1 - a) * d / (d - s)

    d, s, favored, unfavored = compute_sizes(ensemble.strong)
    d_w, s_w, favored_w, unfavored_w = compute_sizes(ensemble.weak)
    weak_unfavored = slice(s, s + d_w - s_w)
    strong, weak = np.where(np.arange(d) < s, favored, unfavored), np.zeros(d)
    weak[:s_w], weak[weak_unfavored] = favored_w, unfavored_w
    if ensemble.middle is not None:
        strong[weak_unfavored] = n**ensemble.middle
    k, rho = ensemble.k or 1, ensemble.correlation
    correlation_root = sqrtm((1 - rho + 1e-14) * np.eye(k) + rho).real
    directions = np.zeros((d, k))
    directions[:k] = np.sqrt(1 - ensemble.spread) * correlation_root
    directions[s : s + k] += np.sqrt(ensemble.spread) * correlation_root
    return np.sqrt(strong), np.sqrt(weak), directions


def solve(x, y, solver, alpha=0):
    xt = x.swapaxes(-1, -2)
    row_count, width = x.shape[-2:]
    if solver == "averaging":
        return xt @ y / row_count
    if row_count > width:
        return np.linalg.solve(xt @ x + alpha * np.eye(width), xt @ y)
    return xt @ np.linalg.solve(x @ xt + alpha * np.eye(row_count), y)


def simulate_literal(ensemble, n, m, trials, solver="mni", alpha=0, pseudolabels="hard"):
    """Return each arm's weights on z, [trials, d, k], and the label directions [d, k]."""
    rng = np.random.default_rng(1)
    strong, weak, directions = build_columns(ensemble, n)

    def to_hard_labels(scores):
        if ensemble.labels == "multiclass":
            return 2 * np.eye(scores.shape[-1])[scores.argmax(-1)] - 1
        return np.sign(scores)

    def fit(z, scale, y):
        v = np.zeros((trials, *directions.shape))
        used = scale > 0
        v[:, used] = scale[used, None] * solve(z[..., used] * scale[used], y, solver, alpha)
        return v

    clean, pool = (rng.standard_normal((trials, row_count, len(strong))) for row_count in (n, m))
    teacher = fit(clean, weak, to_hard_labels(clean @ directions))
    if ensemble.whitened:
        teacher /= np.where(weak > 0, weak, 1)[:, None]
    scores = pool @ teacher
    arms = {
        "weak": teacher,
        "student": fit(pool, strong, to_hard_labels(scores) if pseudolabels == "hard" else scores),
        "ceiling": fit(pool, strong, to_hard_labels(pool @ directions)),
        "strong_clean": fit(clean, strong, to_hard_labels(clean @ directions)),
    }
    return arms, directions


def compute_metrics(v, directions, is_multiclass=False):
    if is_multiclass:
        v, directions = (
            v - v.mean(-1, keepdims=True),
            directions - directions.mean(-1, keepdims=True),
        )
    survival = (v * directions).sum(-2) / np.linalg.norm(directions, axis=-2)
    norm = np.linalg.norm(v, axis=-2)
    metrics = {"survival": survival, "contamination": np.sqrt((norm**2 - survival**2).clip(0))}
    if not is_multiclass:
        metrics["accuracy"] = 1 - np.arccos((survival / norm).clip(-1, 1)) / np.pi
    return {name: values.mean(-1) for name, values in metrics.items()}


def compute_min_p_value(actual, expected):
    return min(ks_2samp(actual[name], expected[name], method="asymp").pvalue for name in expected)
