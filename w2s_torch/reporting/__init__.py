"""Run files, console summaries, HTML reports, figures and Weights & Biases."""

lazy from w2s_torch.reporting.sweep_report import write_report
lazy from w2s_torch.reporting.wandb_run import WandbRun

__all__ = ["WandbRun", "write_report"]
