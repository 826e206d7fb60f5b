"""The linear head."""

import torch
from torch import Tensor, nn

from w2s_torch.data.rows import Batch, Rows
from w2s_torch.data.targets import Targets
from w2s_torch.learners.learner import Learner
from w2s_torch.solvers import Design, FeatureDesign, Solution
from w2s_torch.utils import blas, devices
from w2s_torch.utils.distributed import ProcessGroup
from w2s_torch.utils.errors import InputError

_ACCELERATOR_BATCH_VALUES = 2**26


class LinearProbe(Learner):
    """Scores x·weightᵀ + bias on frozen features, with the weights that `solver` finds.

    `LinearProbe(MinNorm(), bias=False)` is the learner of Wu & Sahai.

    Args:
        solver: Such as `Ridge()`, `Logistic()` or `GradientDescent()`.
        bias: Fit an unpenalized intercept.

    Examples:
        >>> from w2s_torch.solvers import MinNorm
        >>> LinearProbe(MinNorm(), bias=False)
        LinearProbe(solver=MinNorm(), bias=False)
    """

    stored_name = "LinearProbe"

    @property
    def weight(self) -> Tensor:
        """[outputs, d], as scikit-learn's `coef_`, in the precision of the fitted features."""
        return self._get_in_feature_dtype("weight")

    @property
    def bias(self) -> Tensor:
        """[outputs], as scikit-learn's `intercept_`."""
        return self._get_in_feature_dtype("bias")

    def to_linear(self) -> nn.Linear:
        """Return a plain `nn.Linear` with the same scores."""
        layer = nn.Linear(self.weight.shape[1], len(self.weight), device="meta")
        layer.weight, layer.bias = (
            nn.Parameter(self.weight.clone()),
            nn.Parameter(self.bias.clone()),
        )
        return layer

    def _get_in_feature_dtype(self, name: str) -> Tensor:
        self._check_fitted()
        return self.fitted[name].to(self.fitted["precision"].dtype)

    def _build_design(
        self, rows: Rows, targets: Targets, group: ProcessGroup
    ) -> tuple[Design, Targets]:
        return FeatureDesign(rows, self.device, group), targets

    def _extract_state(self, solution: Solution, design: Design) -> dict[str, Tensor]:
        return {
            "weight": solution.weights.T.double().cpu().contiguous(),
            "bias": solution.bias.double().cpu(),
            "precision": torch.zeros(0, dtype=design.dtype),
        }

    def _get_score_batch_size(self) -> int:
        row_count = _ACCELERATOR_BATCH_VALUES // max(self.fitted["weight"].shape)
        factor = max(row_count // self.score_batch_size, 1)
        device = devices.get_float64_device(self.device)
        return devices.scale_chunk_size(self.score_batch_size, device, factor)

    def _compute_scores(self, batch: Batch) -> Tensor:
        device = devices.get_float64_device(self.device)
        weight, x = self.fitted["weight"].to(device), batch.reshape(len(batch), -1)
        if x.shape[1] != weight.shape[1]:
            raise InputError(
                f"The probe was fitted on {weight.shape[1]} features, "
                f"and these rows have {x.shape[1]}."
            )
        return blas.matmul(x.to(device).double(), weight.T) + self.fitted["bias"].to(device)
