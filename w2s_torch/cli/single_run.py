"""One weak → pseudolabel → strong run, from `Settings`."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from w2s_torch import Result, weak_to_strong
from w2s_torch.cli.components import (
    load_data,
    read_learner,
    read_method,
    read_source,
    resolve_learner_config,
    select_teacher,
    uses_gradient_descent,
)
from w2s_torch.cli.job import Job
from w2s_torch.cli.settings import Settings
from w2s_torch.cli.trainer_settings import read_trainer
from w2s_torch.data.module import W2SData
from w2s_torch.evaluation.objective import hold_out_pool_rows
from w2s_torch.reporting.run_files import RUN_FILES
from w2s_torch.sources.raw import RawSource
from w2s_torch.sweeps.identity import compute_inputs_digest
from w2s_torch.utils.distributed import ProcessGroup

UNUSED_REASON = "no learner of this run reads it"


@dataclass(frozen=True)
class RunComponents:
    """The objects that the settings of one run describe.

    Attributes:
        settings: The job's settings.
        student_key: The config key of `strong`.
        source: The data source.
        weak: The teacher's learner.
        strong: The student's learner, or `Auto`.
        method: The method, or None for the default.
    """

    settings: Settings
    student_key: str
    source: Any
    weak: Any
    strong: Any
    method: Any

    @classmethod
    def read(cls, settings: Settings, student_key: str = "strong") -> Self:
        """Seed torch, build the components, and record the settings that a run uses."""
        torch.manual_seed(settings.read("seed"))  # for a user-defined network or method
        weak, strong = read_learner(settings, "weak"), read_learner(settings, student_key)
        method, source = read_method(settings), read_source(settings)
        for key in ("pseudolabels", "save_probs"):
            settings.read(key)
        return cls(settings, student_key, source, weak, strong, method)

    @property
    def options(self) -> dict[str, Any]:
        """The `method` and `pseudolabels` arguments of `weak_to_strong`."""
        return {"method": self.method, "pseudolabels": self.settings.read("pseudolabels")}

    def load(self, group: ProcessGroup) -> tuple[W2SData, Any]:
        """Return the data, and the teacher's learner, which is None if the data has its outputs.

        Raises:
            InputError: The user set a key that has no effect on this data.
        """
        data = load_data(self.source, self.weak, self.strong, group)
        if data.pool.index is None and self.settings.read("save_probs"):
            self.settings.mark_unused("save_probs", "synthetic rows have no predictions.parquet")
            self.settings.check_unused()
        return data, select_teacher(self.settings, data, self.weak)

    def compute_inputs_digest(self) -> str:
        """Return the digest of the run's input files and pretrained weights."""
        return compute_inputs_digest(self.source, [("weak", self.weak), ("strong", self.strong)])

    def describe(self, result: Result) -> dict[str, Any]:
        """Return the config of `result`: unused components are None, and values are effective."""
        config = self.settings.describe()
        del config["overwrite"]
        if self.student_key != "strong":
            student_config = config["study"][self.student_key.removeprefix("study.")]
            config |= {"strong": student_config, "study": None}
        epochs = self.settings.get_value("trainer.max_epochs")
        learners = {"weak": self.weak} if result.teacher is not None else {}
        for role, learner in (learners | {"strong": self.strong}).items():
            key = "weak" if role == "weak" else self.student_key
            if config[role].get("solver"):
                config[role]["solver"] = dict(resolve_learner_config(self.settings, key)["solver"])
            if epochs is not None and uses_gradient_descent(learner) and config[role].get("solver"):
                config[role]["solver"]["epochs"] = epochs
            if isinstance(self.source, RawSource) and isinstance(config["data"].get(role), dict):
                config["data"][role]["name"] = self.source.resolve_view(role, learner.needs).name
        return config


def run_single(job: Job) -> Result:
    """Run a job that is not an experiment, and stage its files.

    Raises:
        InputError: The user set a key that the run does not use.
    """
    settings = job.settings
    job.outputs.check_names(RUN_FILES)
    components = RunComponents.read(settings)
    trainer = read_trainer(settings, job.outputs.path)
    settings.read("pool_holdout")
    if _has_ceiling(settings):
        settings.read("ceiling_split")
    else:
        settings.mark_unused("ceiling_split", "arms has no ceiling")
    if any(map(uses_gradient_descent, (components.weak, components.strong))):
        settings.read("eval_every")
    else:
        settings.mark_unused("eval_every", "no learner is trained by gradient descent")
    settings.check_unused(UNUSED_REASON)

    inputs_digest = components.compute_inputs_digest()
    result = job.launch(_compute_result, trainer)
    result.summary.inputs = inputs_digest
    result.summary.config = components.describe(result)
    if job.fit_cache is not None:
        result.summary.job = job.fit_cache.job
    result.stage_files(job.outputs.staging, settings.read("save_probs"))
    return result


def _has_ceiling(settings: Settings) -> bool:
    arms = settings.read("arms")
    return not isinstance(arms, list) or "ceiling" in arms


def _compute_result(settings: Settings, *, group: ProcessGroup, **options: Any) -> Result:
    """Do the work of each process of a run, encoding included."""
    components = RunComponents.read(settings)
    data, weak = components.load(group)
    if fraction := settings.get_value("pool_holdout"):
        data = hold_out_pool_rows(data, fraction, settings.get_value("seed"))
    options |= {key: settings.get_value(key) for key in ("arms", "eval_every")}
    if _has_ceiling(settings):
        options["ceiling_split"] = settings.get_value("ceiling_split")
    return weak_to_strong(
        data, weak, components.strong, group=group, **components.options, **options
    )
