"""`w2s-report`: summarize the runs below a directory in an HTML report and a table."""

from omegaconf import DictConfig

from w2s_torch.cli.launch import create_settings, launch_command
from w2s_torch.utils.errors import InputError
lazy from w2s_torch.reporting import write_report


def main() -> None:
    """Run the `w2s-report` command."""
    launch_command("report", run_job)


def run_job(config: DictConfig) -> None:
    """Write the report and print its summary."""
    settings = create_settings(config)
    runs, overwrite = settings.read("runs"), settings.read("overwrite")
    settings.check_unused()
    if runs is None:
        raise InputError("runs is not set. Give a directory of runs: w2s-report runs=DIRECTORY.")

    print(f"Report: {write_report(str(runs), overwrite)}")
