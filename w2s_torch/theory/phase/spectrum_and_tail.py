"""Tables for two auxiliary results of the paper: the flat Gram spectrum and the tail bound."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri_exp
from scipy.stats import binomtest

from w2s_torch.theory.settings import ProcedureSettings
from w2s_torch.theory.tail import log_max_cdf, log_tail_rate, tail_threshold
from w2s_torch.theory.wishart import draw_bartlett_factor
from w2s_torch.utils.errors import InputError

_MAX_GRAM_ROWS = 5000
_TAIL_SAMPLE_COUNT = 2_000_000
_MIN_EVENT_COUNT = 10


@dataclass(frozen=True)
class GramSpectrumJob:
    """One draw of the m × m Gram matrix of the pool's strong features.

    Attributes:
        model: The Gaussian model and its sizes.
        seed: Random seed.

    Raises:
        InputError: If `model` is invalid, or m exceeds 5,000.
    """

    model: ProcedureSettings
    seed: int = 0

    def __post_init__(self) -> None:
        if (m := self.model.build_procedure().m) > _MAX_GRAM_ROWS:
            raise InputError(
                f"A Gram spectrum supports m ≤ {_MAX_GRAM_ROWS:,}, got m={m:.3g}. Lower n or u."
            )

    def compute_table(self) -> pd.DataFrame:
        """Draw the Gram matrix and compute its eigenvalues.

        Returns:
            One row per eigenvalue, with `n`, `m`, `rank`, `eigenvalue` (divided by d), and
            `pca_share`, the squared norm of the label direction in the top s principal components.
        """
        procedure, rng = self.model.build_procedure(), np.random.default_rng(self.seed)
        m, sizes = procedure.m, self.model.build_ensemble().strong.at(procedure.n)
        label_column = np.sqrt(sizes.favoured) * rng.standard_normal(m)
        gram = np.outer(label_column, label_column)
        for index, level in enumerate(procedure.spectrum.levels):
            factor = draw_bartlett_factor(rng, 1, m, level.count - (index == 0))[0]
            gram += level.strong * (factor @ factor.T)
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        top = slice(-sizes.s, None)
        pca_share = np.sum((label_column @ eigenvectors[:, top]) ** 2 / eigenvalues[top])
        columns = {"rank": np.arange(1, m + 1), "eigenvalue": eigenvalues[::-1] / sizes.d}
        return pd.DataFrame({"n": procedure.n, "m": m, **columns, "pca_share": pca_share})


@dataclass(frozen=True)
class TailProbabilityJob:
    """P(max ≤ δ·√(2(1 − ρ)·log N)) for N = 10, 100, … 10¹⁶ equicorrelated standard Gaussians.

    Attributes:
        rho: Pairwise correlation ρ, in (0, 1).
        delta: Fraction δ of the typical maximum, in [0, 1).
        seed: Random seed.

    Raises:
        InputError: If `rho` or `delta` is out of range.
    """

    rho: float
    delta: float
    seed: int = 0

    def __post_init__(self) -> None:
        log_tail_rate(10, self.rho, self.delta)

    def compute_table(self) -> pd.DataFrame:
        """Compute the probability exactly, by its asymptotic rate, and by Monte Carlo.

        Returns:
            One row per `N`, with `rho`, `delta`, the threshold `t`, `exact`, `rate` and their
            `ratio`. Where Monte Carlo counts at least ten events, also `sampled` and its 95%
            interval, `sampled_low` and `sampled_high`.
        """
        rng, rows = np.random.default_rng(self.seed), []
        for count in (10**power for power in range(1, 17)):
            t = tail_threshold(count, self.rho, self.delta)
            log_exact = log_max_cdf(t, count, self.rho)
            log_rate = log_tail_rate(count, self.rho, self.delta)
            row = {
                "N": float(count),
                "rho": self.rho,
                "delta": self.delta,
                "t": t,
                "exact": math.exp(log_exact),
                "rate": math.exp(log_rate),
                "ratio": math.exp(log_exact - log_rate),
            }
            # The maximum of N independent normals is Φ⁻¹(U^(1/N)), with U uniform.
            maximum = ndtri_exp(-rng.standard_exponential(_TAIL_SAMPLE_COUNT) / count)
            shared = math.sqrt(self.rho) * rng.standard_normal(_TAIL_SAMPLE_COUNT)
            event_count = int((shared + math.sqrt(1 - self.rho) * maximum <= t).sum())
            if event_count >= _MIN_EVENT_COUNT:
                row["sampled"] = event_count / _TAIL_SAMPLE_COUNT
                interval = binomtest(event_count, _TAIL_SAMPLE_COUNT).proportion_ci()
                row["sampled_low"], row["sampled_high"] = interval
            rows.append(row)
        return pd.DataFrame(rows)
