"""`experiment=cross_validation`: a single run whose accuracy is estimated on its clean rows."""

from dataclasses import asdict
from typing import Any

from w2s_torch.cli.job import Job
from w2s_torch.cli.settings import Settings
from w2s_torch.cli.single_run import RunComponents, run_single
from w2s_torch.cli.trainer_settings import read_trainer
from w2s_torch.loop.cross_validation import CrossValidatedEstimate, cross_validate_student
from w2s_torch.loop.runner import FitRunner
from w2s_torch.utils.distributed import ProcessGroup
from w2s_torch.utils.errors import check_count


def run_cross_validation(job: Job, folds: int) -> None:
    """Stage a single run's files, with the estimate from `folds` folds in its summary.

    `auto` trains on the clean rows, unless the user sets `strong.use_clean`.
    """
    settings = job.settings
    check_count("study.folds", folds, minimum=2)
    is_default = "strong.use_clean" not in settings.given_keys
    if is_default and settings.get_value("strong.use_clean") == "select":
        settings.values["strong"]["use_clean"] = "train"
    trainer = read_trainer(settings)
    result = run_single(job)
    estimate = job.launch(_compute_estimate, trainer)
    result.summary["cross_validation"] = asdict(estimate)
    result.summary.notes += estimate.notes
    result.stage_files(job.outputs.staging, settings.read("save_probs"))
    print(result)


def _compute_estimate(
    settings: Settings, *, group: ProcessGroup, **options: Any
) -> CrossValidatedEstimate:
    components = RunComponents.read(settings)
    data, weak = components.load(group)
    trainer = {key: value for key, value in options.items() if key not in ("tracker", "fit_cache")}
    return cross_validate_student(
        data,
        weak,
        components.strong,
        folds=settings.get_value("study.folds"),
        runner=FitRunner(data.task, trainer, group=group),
        **components.options,
    )
