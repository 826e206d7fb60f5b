"""The HTML report of one run."""

import yaml
from matplotlib.figure import Figure

from w2s_torch.evaluation.summary import RunSummary
from w2s_torch.reporting import formatting, headlines, pages
from w2s_torch.reporting.plots import run_figures
from w2s_torch.reporting.summary_values import compute_error_rates, flatten_scalars
from w2s_torch.utils.files import to_jsonable

_MAX_CLASS_NAMES = 40


def render_run_page(
    summary: RunSummary, command: str | None = None, figures: dict[str, Figure] | None = None
) -> str:
    """Render a run's `report.html`.

    Args:
        summary: The run's summary.
        command: The command line that reproduces the run, if one was recorded.
        figures: The output of `plot_run(summary)`, if the caller has already drawn it.

    Returns:
        A self-contained HTML document.
    """
    metrics = {
        "accuracy": summary.accuracy,
        "balanced accuracy": summary.balanced_accuracy,
        "AUC": summary.auc,
        "exact match": summary.exact_match,
    }
    if all_rows := summary.all_test_rows:
        metrics[f"all {all_rows.rows:,} rows"] = all_rows.accuracy
    learners = {name: arm.learner for name, arm in summary.arms.items()}
    settings = to_jsonable(learners if summary.config is None else summary.config)
    return pages.render_template(
        "run.html",
        run=summary,
        headline=headlines.describe_run(summary),
        recipe=formatting.format_recipe(summary),
        metrics={title: values for title, values in metrics.items() if values},
        clean_size=formatting.format_clean_size(summary.sizes),
        objective=formatting.format_objective(summary),
        error_rates=compute_error_rates(summary),
        figures=run_figures.plot_run(summary) if figures is None else figures,
        spectra=run_figures.get_spectra(summary),
        method=flatten_scalars(summary.method | {"mixture": None}),
        reports={
            name: flatten_scalars(arm.report | {"mixture": None})
            for name, arm in summary.arms.items()
        },
        max_class_names=_MAX_CLASS_NAMES,
        command=command,
        settings=yaml.safe_dump(settings, sort_keys=False, allow_unicode=True),
    )
