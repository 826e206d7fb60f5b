"""The Gaussian model (ensembles, theorems, formulas, samplers), and forecasts on real features."""

lazy from w2s_torch.theory.ensembles import BiLevel, SubsetEnsemble
lazy from w2s_torch.theory.forecast import forecast_accuracy
lazy from w2s_torch.theory.measures import ArmMetrics
lazy from w2s_torch.theory.prediction import Prediction, predict, pseudolabels_needed
lazy from w2s_torch.theory.procedure import ARMS, Procedure, SolverSpec
lazy from w2s_torch.theory.shrinkage import compute_regularization
lazy from w2s_torch.theory.simulation import Simulation, simulate, simulate_grid
lazy from w2s_torch.theory.spectrum import Level, Spectrum
lazy from w2s_torch.theory.tail import log_max_cdf, log_tail_rate, max_cdf, tail_threshold
lazy from w2s_torch.theory.teacher_ranking import rank_teachers
lazy from w2s_torch.theory.theorems import (
    Condition,
    Verdict,
    clean_binary,
    clean_multiclass,
    snr_exponent,
    summarize_verdicts,
    u_clean,
    u_derived,
    u_published,
    weak_to_strong_binary,
    weak_to_strong_derived,
    weak_to_strong_multilabel,
)

__all__ = [
    "ARMS",
    "ArmMetrics",
    "BiLevel",
    "Condition",
    "Level",
    "Prediction",
    "Procedure",
    "Simulation",
    "SolverSpec",
    "Spectrum",
    "SubsetEnsemble",
    "Verdict",
    "clean_binary",
    "clean_multiclass",
    "compute_regularization",
    "forecast_accuracy",
    "log_max_cdf",
    "log_tail_rate",
    "max_cdf",
    "predict",
    "pseudolabels_needed",
    "rank_teachers",
    "simulate",
    "simulate_grid",
    "snr_exponent",
    "summarize_verdicts",
    "tail_threshold",
    "u_clean",
    "u_derived",
    "u_published",
    "weak_to_strong_binary",
    "weak_to_strong_derived",
    "weak_to_strong_multilabel",
]
