"""`w2s-phase`: phase diagrams and curves of the Gaussian model."""

import re
import sys

from omegaconf import DictConfig

from w2s_torch.cli.job_outputs import open_job_outputs
from w2s_torch.cli.launch import create_settings, get_output_directory, launch_command
from w2s_torch.cli.tracking import create_tracker, read_logger
lazy from w2s_torch.experiments.phase import PhaseStudy


def main() -> None:
    """Run the `w2s-phase` command, whose `experiment=` is the group `phase_experiment`."""
    sys.argv[1:] = (
        re.sub(r"^\+?experiment=", "phase_experiment=", argument) for argument in sys.argv[1:]
    )
    launch_command("phase", run_job)


def run_job(config: DictConfig) -> None:
    """Compute the grid, write the table and the figure, and print a summary."""
    settings, directory = create_settings(config), get_output_directory()
    study = PhaseStudy.from_settings(settings.values)
    read_logger(settings, has_result=False)
    for key in ("overwrite", *study.used_keys):
        settings.read(key)
    settings.check_unused("every panel replaces it, sweeps it or does not read it")
    with create_tracker(config) as tracker:
        with open_job_outputs(config, "w2s-phase") as outputs:
            outputs.check_names(f"phase.{suffix}" for suffix in ("csv", "png", "pdf"))
            table, figures = study.run(outputs.staging)
        tracker.log_files(outputs.published)
    print(study.format_summary(table))
    print(f"Saved {', '.join(path.name for path in figures)} and phase.csv in {directory}")
