"""Measures of how closely a finetuned network followed its linearization."""

from typing import Any

import torch
from torch import Tensor

from w2s_torch.data.rows import iter_slices
from w2s_torch.ntk.designs import JacobianDesign, NetworkDesign
from w2s_torch.ntk.kernel import TangentKernel
from w2s_torch.ntk.network import Network
from w2s_torch.utils.errors import InputError

_MIN_ROWS, _MAX_ROWS = 4, 64
_MAX_COST_FRACTION = 0.1
_NEGLIGIBLE_MULTIPLICATIONS = 2e9
_MULTIPLICATIONS_PER_ACTIVATION = 100


def compute_laziness_metrics(design: NetworkDesign, trained_row_count: int) -> dict[str, Any]:
    """Compute the measures that `FineTune` defines, on as many rows as the fit's cost allows.

    Args:
        design: The network at its trained weights, which are unchanged afterwards.
        trained_row_count: The number of rows in all updates of the fit.

    Returns:
        The three measures and `diagnostic_rows`. A measure that is too costly or fails is None,
        and `diagnostics_error` then gives the cause.
    """
    network = design.network
    trained_weights = network.flatten_parameters()
    displacement = trained_weights - design.initial_weights
    row_count = min(_choose_row_count(network, trained_row_count), len(design))
    metrics: dict[str, Any] = {
        "linearization_gap": None,
        "weight_movement": _compute_norm_ratio(displacement, design.initial_weights),
        "kernel_drift": None,
    }
    if row_count < min(_MIN_ROWS, len(design)):
        return metrics | {"diagnostics_error": "The measures would cost over a tenth of this fit."}
    order = torch.randperm(len(design), generator=torch.Generator().manual_seed(0))
    rows = design.rows.select(order[:row_count])
    try:
        kernel = TangentKernel(network)
        final_scores, final_kernel = network.compute_outputs(rows), kernel(rows)
        network.load_parameters(design.initial_weights)
        change, initial_kernel = final_scores - network.compute_outputs(rows), kernel(rows)
        jacobian, slices = JacobianDesign(network, rows), iter_slices(row_count, network.batch_size)
        linear = torch.cat([jacobian.evaluate(displacement[None, None], s)[0] for s in slices])
    except (InputError, RuntimeError) as error:  # a failed diagnostic must not discard the fit
        return metrics | {"diagnostics_error": str(error)}
    finally:
        network.load_parameters(trained_weights)
    return metrics | {
        "linearization_gap": _compute_norm_ratio(change - linear, change),
        "kernel_drift": _compute_norm_ratio(final_kernel - initial_kernel, initial_kernel),
        "diagnostic_rows": row_count,
    }


def _choose_row_count(network: Network, trained_row_count: int) -> int:
    """Count forward passes, not seconds, so that the result does not depend on the machine."""
    passes_per_row = 7 + 8 * network.output_count  # two kernels, two forward passes and a JVP
    pass_cost = network.parameter_count + _MULTIPLICATIONS_PER_ACTIVATION * network.activation_count
    budget = max(
        _MAX_COST_FRACTION * 3 * trained_row_count, _NEGLIGIBLE_MULTIPLICATIONS / pass_cost
    )
    return min(int(budget / passes_per_row), _MAX_ROWS)


def _compute_norm_ratio(numerator: Tensor, denominator: Tensor) -> float | None:
    return float(numerator.norm() / denominator.norm()) if denominator.any() else None
