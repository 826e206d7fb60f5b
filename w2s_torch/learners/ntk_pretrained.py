"""The linearization of a `Pretrained` model in its LoRA adapters and head."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from w2s_torch.data.rows import Batch, RawRows, Rows
from w2s_torch.data.targets import Targets
from w2s_torch.learners.descent import Descent
from w2s_torch.learners.learner import Learner
from w2s_torch.learners.pretrained import PretrainedHead
from w2s_torch.learners.scorers import Scorer
from w2s_torch.learners.training import FitProblem
from w2s_torch.models import Pretrained
from w2s_torch.solvers import Design, FeatureDesign, GradientDescent, KernelDesign, Solution
from w2s_torch.utils import blas, memory
from w2s_torch.utils.distributed import ProcessGroup
from w2s_torch.utils.errors import InputError
lazy from w2s_torch.models.features import LinearHeadNetwork
lazy from w2s_torch.models.network import PretrainedNetwork
lazy from w2s_torch.models.tangent import AdapterJacobian, AdapterKernel

_STATE_PREFIX = "network."
_SOLVER_BYTES = 40  # per kernel entry: the five float64 matrices that a solver holds at once
_FACTORIZATION_BYTES = 64  # per entry, for `factorize_kernel` and a search on its features
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "kernel": (None, "traced", "summed"),
    "form": (None, "dual"),
    "offset": (False,),
    "projection": (None,),
    "save_rows": (False,),
}


def check_linearizable(model: Pretrained, settings: Mapping[str, Any]) -> None:
    """Raise `InputError` if `model`, or one of the `settings` of `NTKHead`, is unsupported."""
    if model.lora is None:
        raise InputError(
            "NTKHead linearizes a Pretrained model in its adapters, and lora=None has none. "
            "Pass lora=LoRA(), or use LastBlocks to linearize the model's own weights."
        )
    if model.dropout:
        raise InputError("dropout=True has no effect on a tangent kernel. Unset it.")
    for name, values in _SUPPORTED_VALUES.items():
        if settings[name] not in values:
            raise InputError(
                f"{name}={settings[name]!r} does not apply to a Pretrained model, whose kernel is "
                "exact, dual and shared by all classes. Unset it."
            )


class PretrainedTangentHead(PretrainedHead):
    """The methods of `NTKHead` for a `Pretrained` model.

    The solver runs on the kernel of a network with one output. `fitted` holds that network's
    adapters and head, and primal weights for each of the task's outputs. It has no training row.
    """

    budget_gb: float | None

    def kernel(self, x: Any, x2: Any = None, kind: str = "traced") -> Tensor:
        """Compute the exact [n, m] kernel of n inputs `x` and m inputs `x2` (by default `x`).

        The norm of the random head is that of the last fit; without one it is chosen on `x`.

        Raises:
            InputError: A side has no rows, or `kind` is not "traced" or "summed".
        """
        sides: Any = [self._to_rows(side, not self.fitted) for side in (x, x2) if side is not None]
        if kind not in _SUPPORTED_VALUES["kernel"] or not all(map(len, sides)):
            raise InputError("kernel requires rows on each side, and kind='traced' or 'summed'.")
        jacobian = self._get_jacobian() if self.fitted else self._build_jacobian(sides[0])
        kernel = AdapterKernel(jacobian, sides[0], self.budget_gb and self.budget_gb * 1e9)
        with self._use_full_precision():
            gram = kernel.compute_gram() if x2 is None else kernel.compute_cross_gram(sides[1])
        return gram.cpu()

    def factorize_kernel(
        self, rows: RawRows, other_rows: RawRows, group: ProcessGroup
    ) -> tuple[list[Tensor], Callable[[Learner], Learner]]:
        """Compute explicit features on which a linear probe is equivalent to this head.

        Args:
            rows: n training rows.
            other_rows: m further rows, whose gradients are projected on the span of the first.
            group: The processes that share `rows`. Each of them must make this call.

        Returns:
            Features [n, r] and [m, r] on the CPU, whose inner products with the first are the
            kernel; and a function from a fitted `LinearProbe` of them to a head with its scores.
        """
        with self._use_full_precision():
            kernel = self._build_adapter_kernel(rows, group, _FACTORIZATION_BYTES)
            design, to_dual = KernelDesign(kernel.compute_gram()).to_feature_design(center=False)
            cross_gram = kernel.compute_cross_gram(other_rows).to(design.device).double()
        assert isinstance(design, FeatureDesign)
        projection = to_dual(torch.eye(design.feature_count, device=design.device))
        features = [design.rows[:], blas.matmul(cross_gram.T, projection)]

        def convert_probe(probe: Learner) -> Learner:
            head = self.clone()
            head.solver = probe.solver
            head.set_extra_state(probe.get_extra_state() | {"report": dict(probe.report)})
            head._cache = {"kernel": kernel}
            coefficients = to_dual(probe.fitted["weight"].T.to(design.device))
            with self._use_full_precision():
                head.fitted = head._extract_state(
                    Solution(coefficients, probe.fitted["bias"]), design
                )
            head.release_memory()
            return head

        return [part.float().cpu() for part in features], convert_probe

    def save_pretrained(self, directory: str | Path, merge: bool = False) -> None:
        """Raise `InputError`, since no library loads a linearized model."""
        raise InputError("save_pretrained requires FineTune(Pretrained(...)). Call save.")

    def _build_adapter_kernel(
        self, rows: RawRows, group: ProcessGroup, entry_bytes: int = _SOLVER_BYTES
    ) -> AdapterKernel:
        description = f"The tangent kernel (n={len(rows):,})"
        hint = "Use fewer rows, or finetune_lora."
        memory.require_memory(entry_bytes * len(rows) ** 2, description, hint, self.device)
        self.release_memory()
        budget_bytes = self.budget_gb and self.budget_gb * 1e9
        return AdapterKernel(self._build_jacobian(rows), rows, budget_bytes, group)

    def _build_jacobian(self, rows: RawRows) -> AdapterJacobian:
        network = LinearHeadNetwork(self._initial_module, rows.kind, 1)
        jacobian = AdapterJacobian(network.to(self.device))
        jacobian.initialize_head(rows)
        return jacobian

    def _get_jacobian(self) -> AdapterJacobian:
        if "jacobian" not in self._cache:
            self._cache["jacobian"] = AdapterJacobian(self._restore_module())
        self._cache["jacobian"].network.to(self.device)
        return self._cache["jacobian"]

    def _restore_module(self) -> PretrainedNetwork:
        """Return the network with one output, at the weights where it is linearized."""
        state = {
            name.removeprefix(_STATE_PREFIX): tensor
            for name, tensor in self.fitted.items()
            if name.startswith(_STATE_PREFIX)
        }
        description = self.report["base_model"] | {"config": self._initial_module}
        return LinearHeadNetwork.restore(description, state)

    def _build_design(
        self, rows: Rows, targets: Targets, group: ProcessGroup
    ) -> tuple[Design, Targets]:
        assert isinstance(rows, RawRows)
        kernel = self._build_adapter_kernel(rows, group)
        self._cache = {"jacobian": kernel.jacobian, "kernel": kernel}
        return KernelDesign(kernel.compute_gram(), group=group), targets

    def _extract_state(self, solution: Solution, design: Design) -> dict[str, Tensor]:
        kernel = self._cache["kernel"]
        network = kernel.jacobian.network
        self.report |= {
            "kernel": "traced",
            "form": "dual",
            "outputs": 1,
            "parameters": kernel.jacobian.parameter_count,
            "base_model": network.describe(),
            "inputs": kernel.rows.inputs.describe(),
        }
        return {
            **{_STATE_PREFIX + name: part for name, part in network.get_trained_state().items()},
            "weights": kernel.compute_weights(solution.weights),
            "bias": solution.bias.double().cpu(),
        }

    def _end_fit(self) -> None:
        super()._end_fit()
        self._cache.pop("kernel", None)

    def _compute_scores(self, batch: Batch) -> Tensor:
        if batch.kind != (kind := self.report["base_model"]["kind"]):
            raise InputError(f"The learner was fitted on {kind}s, and x holds {batch.kind}s.")
        weights = self.fitted["weights"].to(self.device)
        scores = weights.new_empty(len(batch), weights.shape[1])
        for indices, gradients in self._get_jacobian().iter_batches(RawRows(batch)):
            scores[indices] = blas.matmul(gradients, weights)
        return scores.cpu() + self.fitted["bias"]

    # Gradient descent runs on the kernel, as it does for any linear learner.

    def _get_trainer_defaults(
        self, given: Mapping[str, Any], group: ProcessGroup
    ) -> dict[str, Any]:
        return Learner._get_trainer_defaults(self, given, group)

    def _build_scorer(self, problem: FitProblem, solver: GradientDescent) -> tuple[Scorer, Targets]:
        return Learner._build_scorer(self, problem, solver)

    def _store_parameters(self, descent: Descent, is_final: bool) -> None:
        Learner._store_parameters(self, descent, is_final)
