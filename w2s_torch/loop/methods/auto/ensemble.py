"""The steps of `Auto`: fit candidates, validate them on the clean rows, and stack them."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from w2s_torch.data.rows import Rows, iter_slices
from w2s_torch.data.targets import Targets
from w2s_torch.learners import Learner, LinearProbe
from w2s_torch.loop.method import MethodInput
from w2s_torch.loop.methods.auto import prior, stacking
from w2s_torch.loop.methods.auto.candidates import (
    BatchedLinearWeights,
    CandidateFitter,
)
from w2s_torch.loop.methods.auto.cross_fit import CrossFit, to_pseudolabel_logits
from w2s_torch.loop.methods.auto.probes import fit_tuned_probes
from w2s_torch.loop.methods.auto.refits import refit_probe
from w2s_torch.loop.methods.sampling import make_permutation
from w2s_torch.solvers import AutoMixture, FeatureDesign
from w2s_torch.solvers.class_prior import match_class_prior
from w2s_torch.utils import memory
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.progress import track_progress

type CandidateKey = tuple[str, str]
"""The name of a family, and of a candidate in it."""
type Mixture = dict[CandidateKey, float]
"""The weight of each candidate's scores."""

_DEFAULT_CANDIDATES = ("soft_2", "hard_2", "narrow_3", "narrow_8", "wide_3", "wide_8")
_PROBE_NAMES = ("logistic", "ridge")
_MIN_BLOCK_ROWS = 4096
_MAX_BLOCK_ROWS = 32_768
_MAX_BLOCK_VALUES = 2**26
_MAX_BLOCK_SCORES = 2**21
_MAX_CALIBRATION_ROWS = 5000
_PRIOR_ROUNDS = 2
_MAX_PRIOR_ROWS = 10_000
_BYTES_PER_FEATURE = 20
_BYTES_PER_SCORE = 400  # six labelers times thirteen candidates, and their temporaries


class _Family(NamedTuple):
    """The labeler of a set of candidates: its [m, k] logits for pool indices, and [k] prior."""

    compute_logits: Callable[[Tensor], Tensor]
    class_prior: Tensor


class EnsembleBuilder:
    """Fits the candidates of one `MethodInput` and their mixtures.

    A large pool is split at random into blocks that fit in memory. The first block determines the
    mixture weights, and each candidate is then averaged over its fits to all blocks. Call
    `fit_unsupervised_mixture` first and `build_probes` last.

    Args:
        inputs: The teacher, the clean rows and the pool.

    Attributes:
        blocks: The pool indices of each block.
        fitter: The fitter of the first block.
        models: Each candidate's f linear models; see `CrossFit`.
        validation_scores: Each candidate's [v, k] out-of-fold scores.

    Raises:
        InputError: A block does not fit in memory.
    """

    def __init__(self, inputs: MethodInput) -> None:
        self.inputs, self.task_type = inputs, inputs.task.type
        self.blocks = _split_pool(inputs)
        self.fitter = self._build_fitter(self.blocks[0])
        self.families: dict[str, _Family] = {}
        self.models: dict[CandidateKey, BatchedLinearWeights] = {}
        self.validation_scores: dict[CandidateKey, Tensor] = {}

    def fit_unsupervised_mixture(self) -> Mixture:
        """Fit the `use_clean=none` mixture: equal weights, calibrated on the teacher's labels."""
        inputs, task_type = self.inputs.with_majority_vote(), self.task_type
        compute_logits = partial(_compute_teacher_logits, inputs)
        logits = compute_logits(self.blocks[0])
        is_labeled = inputs.teacher_predictions.is_labeled[self.blocks[0]].cpu()
        if not is_labeled.any():
            raise InputError(
                f"auto found no vote in a random block of {len(logits):,} pool rows. Add sources, "
                "or remove most of the rows on which all sources abstain."
            )
        class_prior = teacher_prior = task_type.to_probabilities(logits).mean(0)
        if inputs.teacher.learner is not None:  # its prior has the sampling error of n clean rows
            class_prior = prior.shrink_prior(class_prior, len(inputs.clean), task_type)
        class_prior = prior.clip_prior(class_prior, teacher_prior[None], task_type)[0]
        self.pool_prior = class_prior
        self.families["none"] = _Family(compute_logits, class_prior)
        fits = self.fitter.fit_candidates(logits[None], class_prior[None], _DEFAULT_CANDIDATES)
        self.models |= {("none", name): models for name, models in fits}
        mixture = self._make_default_mixture({"none": 1.0})
        indices = make_permutation(len(logits))
        indices = indices[is_labeled[indices]][:_MAX_CALIBRATION_ROWS]
        labels = Targets(task_type.to_hard_targets(logits[indices]), task_type)
        scores = self.fitter.compute_scores(self._combine_models(mixture))[0, indices]
        scale = stacking.fit_temperature(scores, labels, class_prior)
        return {key: scale * weight for key, weight in mixture.items()}

    def fit_selected_mixture(self, cross_fit: CrossFit) -> Mixture:
        """Fit the `use_clean=select` mixture: the teacher's candidates, stacked on clean rows."""
        self._fit_teacher_family(cross_fit)
        return self._stack_families(cross_fit, {"teacher": 1.0})

    def fit_trained_mixture(self, cross_fit: CrossFit) -> Mixture:
        """Fit the `use_clean=train` mixture.

        Probes fitted on the clean rows are added as candidates. Their mixture with the teacher and
        its candidates is the labeler of a second family, `joint`.

        Args:
            cross_fit: The teacher's refits, with `trains_on_clean` set.

        Returns:
            The stacked weights of the families `teacher`, `joint` and `clean`.
        """
        inputs, fitter = self.inputs, self.fitter
        self._fit_clean_probes(cross_fit, self._fit_teacher_family(cross_fit))
        mixture, teacher_weight = self._stack_with_teacher(
            cross_fit, {"teacher": 0.5, "clean": 0.4}
        )
        if cross_fit.has_label_shift:
            self.pool_prior = self._estimate_prior(cross_fit, mixture, teacher_weight)
        models = self._combine_models(mixture)

        def compute_logits(indices: Tensor) -> Tensor:
            rows = inputs.pool.strong.select(indices)
            scores = fitter.compute_scores(models.select_first(), rows)[0]
            return scores + teacher_weight * _compute_teacher_logits(inputs, indices)

        logits = fitter.compute_scores(models) + teacher_weight * cross_fit.pool_logits
        labeler_priors = (cross_fit.teacher_priors + cross_fit.labels.values.mean(0)) / 2
        self._fit_family(cross_fit, "joint", compute_logits, logits, labeler_priors)
        return self._stack_families(cross_fit, {"teacher": 0.0, "joint": 0.7, "clean": 0.3})

    def predict_proba(self, mixture: Mixture, rows: Rows | None) -> Tensor:
        """Compute the [n, k] probabilities of `mixture` for `rows`, or for the first block."""
        models, _ = self._combine_with_prior(mixture)
        return self.task_type.to_probabilities(self.fitter.compute_scores(models, rows)[0])

    def build_probes(self, mixtures: list[Mixture]) -> list[Learner]:
        """Average the candidates over all blocks, and convert each mixture to one probe.

        Args:
            mixtures: Outputs of the `fit_*_mixture` methods.

        Returns:
            A fitted `LinearProbe` for each mixture, whose mean probabilities on the first block
            equal the estimated class prior.
        """
        self._average_blocks({key for mixture in mixtures for key in mixture if mixture[key]})
        return [self._build_probe(mixture) for mixture in mixtures]

    def _build_fitter(self, indices: Tensor) -> CandidateFitter:
        runner, rows = self.inputs.runner, self.inputs.pool.strong.select(indices)
        return CandidateFitter(rows, self.task_type, runner.group, runner.data_device)

    def _fit_teacher_family(self, cross_fit: CrossFit) -> Tensor:
        """Fit the teacher's candidates at the pool's prior, and return their [f, k] priors.

        Under label shift, fitting and estimating alternate: candidates separate the classes
        better than the teacher does, and more so as their prior improves.
        """
        compute_logits = partial(_compute_teacher_logits, self.inputs)
        labeler = compute_logits, cross_fit.pool_logits, cross_fit.teacher_priors
        if not cross_fit.has_label_shift:
            self.pool_prior = cross_fit.clean_prior
        for _ in range(_PRIOR_ROUNDS if cross_fit.has_label_shift else 0):
            self._fit_family(cross_fit, "teacher", *labeler)
            mixture, teacher_weight = self._stack_with_teacher(cross_fit, {"teacher": 0.9})
            self.pool_prior = self._estimate_prior(cross_fit, mixture, teacher_weight)
        return self._fit_family(cross_fit, "teacher", *labeler)

    def _fit_clean_probes(self, cross_fit: CrossFit, class_priors: Tensor) -> None:
        """Add the family `clean`: probes fitted on the clean rows and without each fold."""
        runner, rows = self.inputs.runner, self.inputs.clean.strong
        probes = fit_tuned_probes("clean_probes", runner, rows, self.inputs.clean_labels)
        for name, probe in zip(_PROBE_NAMES, probes, strict=True):
            refits = refit_probe(probe, rows, cross_fit.labels, cross_fit.folds, runner)
            weights = probe.fitted["weight"].T.to(runner.data_device)
            weights = torch.stack([weights, *(fit.weights for fit in refits)])
            scores = self.fitter.compute_centered_scores(weights)
            models = self.fitter.normalize_weights(weights, scores, class_priors)
            self._add_candidates(cross_fit, {("clean", name): models})

    def _stack_with_teacher(
        self, cross_fit: CrossFit, family_weights: dict[str, float]
    ) -> tuple[Mixture, float]:
        """Stack families with the teacher's logits; return the mixture and the logits' weight."""
        mean = cross_fit.pool_logits.mean(1, keepdim=True)
        scale = float((cross_fit.pool_logits - mean).square().mean().sqrt()) or 1.0
        self.validation_scores["weak", "logits"] = (cross_fit.validation_logits - mean[0]) / scale
        mixture = self._stack_families(cross_fit, family_weights | {"weak": 0.1})
        teacher_weight = mixture.pop(("weak", "logits")) / scale
        return mixture, teacher_weight

    def _estimate_prior(
        self, cross_fit: CrossFit, mixture: Mixture, teacher_weight: float
    ) -> Tensor:
        """Estimate the pool's [k] prior from `mixture` plus `teacher_weight` × teacher logits."""
        clean_logits = teacher_weight * cross_fit.validation_logits
        clean_logits += sum(weight * self.validation_scores[key] for key, weight in mixture.items())
        pool_logits = self.fitter.compute_scores(self._combine_models(mixture))
        pool_logits = pool_logits + teacher_weight * cross_fit.pool_logits
        pool_logits = (pool_logits[1:] if cross_fit.folds else pool_logits).flatten(0, 1)
        return prior.estimate_shifted_prior(
            clean_logits,
            pool_logits[make_permutation(len(pool_logits))[:_MAX_PRIOR_ROWS]],
            cross_fit.labels.select(cross_fit.validation_indices),
            self.families["none"].class_prior,
        )

    def _fit_family(
        self,
        cross_fit: CrossFit,
        family: str,
        compute_logits: Callable[[Tensor], Tensor],
        logits: Tensor,
        labeler_priors: Tensor,
    ) -> Tensor:
        """Fit all candidates to [f, m, k] `logits`, and return their [f, k] class priors."""
        class_priors = prior.clip_prior(self.pool_prior, labeler_priors, self.task_type)
        self.families[family] = _Family(compute_logits, class_priors[0])
        fits = self.fitter.fit_candidates(logits, class_priors)
        self._add_candidates(cross_fit, {(family, name): models for name, models in fits})
        return class_priors

    def _add_candidates(
        self, cross_fit: CrossFit, candidates: dict[CandidateKey, BatchedLinearWeights]
    ) -> None:
        """Store `candidates` and their out-of-fold scores."""
        models = BatchedLinearWeights(*map(torch.cat, zip(*candidates.values(), strict=True)))
        rows = self.inputs.clean.strong.select(cross_fit.validation_indices)
        batches = self.fitter.compute_scores(models, rows).chunk(len(candidates))
        self.models |= candidates
        for key, scores in zip(candidates, batches, strict=True):
            self.validation_scores[key] = cross_fit.select_out_of_fold(scores)

    def _make_default_mixture(self, family_weights: dict[str, float]) -> Mixture:
        """Divide each family's weight equally among its default candidates."""
        mixture: Mixture = {}
        for family, family_weight in family_weights.items():
            is_default = {
                key: key[1] in _DEFAULT_CANDIDATES or family not in self.families
                for key in self.models | self.validation_scores
                if key[0] == family
            }
            count = sum(is_default.values())
            mixture |= {key: family_weight * flag / count for key, flag in is_default.items()}
        return mixture

    def _stack_families(self, cross_fit: CrossFit, family_weights: dict[str, float]) -> Mixture:
        """Fit the weights of the families' candidates, regularized toward `family_weights`."""
        default, labels = self._make_default_mixture(family_weights), cross_fit.labels
        weights = stacking.fit_stacking_weights(
            torch.stack([self.validation_scores[key] for key in default]),
            labels.select(cross_fit.validation_indices),
            cross_fit.clean_prior,
            torch.tensor(list(default.values())),
            fit_bias=cross_fit.has_label_shift,
        )
        return dict(zip(default, weights.tolist(), strict=True))

    def _combine_models(self, mixture: Mixture) -> BatchedLinearWeights:
        """Sum the candidates' weights and biases, multiplied by their mixture weights."""
        weights = [factor * self.models[key].weights for key, factor in mixture.items()]
        biases = [factor * self.models[key].bias for key, factor in mixture.items()]
        return BatchedLinearWeights(torch.stack(weights).sum(0), torch.stack(biases).sum(0))

    def _combine_with_prior(self, mixture: Mixture) -> tuple[BatchedLinearWeights, Tensor]:
        """Combine `mixture` with a bias that matches its last family's prior; return both."""
        models = self._combine_models(mixture)
        last_family = [family for family, _ in mixture if family in self.families][-1]
        class_prior = self.families[last_family].class_prior
        scores = self.fitter.compute_scores(models)
        offset = match_class_prior(scores, class_prior[None], self.task_type, steps=100)
        return BatchedLinearWeights(models.weights, models.bias + offset), class_prior

    def _average_blocks(self, keys: set[CandidateKey]) -> None:
        """Replace the models of `keys` by their running mean over the blocks."""
        self.models = {key: models.select_first() for key, models in self.models.items()}
        families = [family for family in self.families if any(key[0] == family for key in keys)]
        for count, block in enumerate(track_progress(self.blocks[1:], "Pool blocks"), 2):
            fitter = self._build_fitter(block)
            batch_size = fitter.count_concurrent_fits(self.inputs.task.outputs)
            for part in iter_slices(len(families), batch_size):
                for key, models in self._fit_block(fitter, block, families[part], keys):
                    for mean, value in zip(self.models[key], models, strict=True):
                        mean.lerp_(value, 1 / count)

    def _fit_block(
        self,
        fitter: CandidateFitter,
        block: Tensor,
        families: Sequence[str],
        keys: set[CandidateKey],
    ) -> Iterator[tuple[CandidateKey, BatchedLinearWeights]]:
        """Fit those of `keys` that belong to `families`, as one batch of labelers."""
        logits = torch.stack([self.families[family].compute_logits(block) for family in families])
        class_priors = torch.stack([self.families[family].class_prior for family in families])
        names = {name for family, name in keys if family in families}
        for name, models in fitter.fit_candidates(logits, class_priors, names):
            for family, family_models in zip(families, models.split(len(families)), strict=True):
                if (family, name) in keys:
                    yield (family, name), family_models

    def _build_probe(self, mixture: Mixture) -> Learner:
        models, class_prior = self._combine_with_prior(mixture)
        total = sum(mixture.values()) or 1.0
        fractions = {"/".join(key): weight / total for key, weight in mixture.items() if weight}
        inputs, probe = self.inputs, LinearProbe(AutoMixture())
        fitted = {
            "weight": models.weights[0].T.contiguous().cpu(),
            "bias": models.bias[0, 0].cpu(),
            "precision": torch.zeros(0, dtype=FeatureDesign(inputs.pool.strong).dtype),
        }
        state = {"task": inputs.task.describe(), "linear_link": None, "view": None}
        report = {"mixture": fractions, "shares": class_prior.tolist()}
        probe.set_extra_state({**state, "report": report, "fitted": fitted})
        return probe


def _compute_teacher_logits(inputs: MethodInput, indices: Tensor) -> Tensor:
    return to_pseudolabel_logits(inputs.teacher_predictions.select(indices), inputs.pseudolabels)


def _split_pool(inputs: MethodInput) -> list[Tensor]:
    """Split the pool indices at random into sorted blocks of nearly equal size.

    The blocks determine the student, so their size does not depend on the device.
    """
    pool_size, output_count = len(inputs.pool), inputs.task.outputs
    feature_count = math.prod(inputs.pool.strong.shape[1:])
    block_size = min(_MAX_BLOCK_VALUES // feature_count, _MAX_BLOCK_SCORES // output_count)
    block_size = min(max(block_size, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)
    blocks = make_permutation(pool_size).tensor_split(math.ceil(pool_size / block_size))
    row_count = len(blocks[0])
    byte_count = _BYTES_PER_FEATURE * row_count * feature_count
    byte_count += _BYTES_PER_SCORE * (row_count + feature_count) * output_count
    description = (
        f"auto, on blocks of {row_count:,} rows with {feature_count:,} features and "
        f"{output_count:,} outputs,"
    )
    hint = "Use strong=ridge or strong=sgd."
    memory.require_memory(byte_count, description, hint, inputs.runner.data_device)
    return [block.sort().values for block in blocks]
