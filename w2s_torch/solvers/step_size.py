"""Estimation of a stable learning rate from the scale of a design."""

from torch import Tensor

from w2s_torch.solvers.design import Design
from w2s_torch.solvers.linalg import draw_gaussian

_FINITE_DIFFERENCE_STEP = 1e-2
_POWER_ITERATIONS = 8


def estimate_stable_learning_rate(
    design: Design, rows: Tensor, outputs: int, noise: float
) -> float:
    """Estimate the learning rate 1/(λ + noise·T), which is stable for a loss of unit curvature.

    λ is the top eigenvalue of the mean of x·xᵀ, found by power iteration on finite differences, and
    T is the mean of |x|². A network's curvature grows during training, so a nonlinear design gets a
    quarter of that rate.

    Args:
        design: The design to train.
        rows: [b] indices of the rows to measure on.
        outputs: The number of score columns, k.
        noise: The variance of a minibatch mean, relative to that of one row.

    Returns:
        The learning rate; 1 if the gradient is zero.
    """
    initial_weights = design.zeros(outputs)
    initial_scores = design.evaluate_minibatch(initial_weights, rows, outputs)[0]
    residual = draw_gaussian(initial_scores.shape, initial_scores)
    residual = residual / residual.norm()
    top_eigenvalue = trace = 0.0
    for step in range(_POWER_ITERATIONS):
        gradient = design.evaluate_minibatch(initial_weights, rows, outputs)[1](residual)
        gradient_norm = float(gradient.norm())
        if not gradient_norm > 0:
            return 1.0
        top_eigenvalue = gradient_norm**2 / len(rows)
        trace = trace if step else gradient_norm**2
        score_change = (
            design.evaluate_minibatch(
                gradient * (_FINITE_DIFFERENCE_STEP / gradient_norm), rows, outputs
            )[0]
            - initial_scores
        )
        residual = score_change / score_change.norm()
    return (1.0 if design.linear else 0.25) / (top_eigenvalue + noise * trace)
