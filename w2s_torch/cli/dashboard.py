"""`w2s-dashboard`: save a preconfigured workspace view of a W&B project."""

from importlib.util import find_spec

from omegaconf import DictConfig

from w2s_torch.cli.launch import create_settings, launch_command
from w2s_torch.utils.errors import InputError
lazy from w2s_torch.reporting.dashboard import save_dashboard


def main() -> None:
    """Run the `w2s-dashboard` command."""
    launch_command("dashboard", run_job)


def run_job(config: DictConfig) -> None:
    """Save the view and print its URL."""
    settings = create_settings(config)
    project, entity, name = map(settings.read, ("project", "entity", "name"))
    settings.check_unused()
    if not find_spec("wandb_workspaces"):
        raise InputError(
            "w2s-dashboard requires an extra. In the checkout: pip install '.[dashboard]'."
        )

    entity = None if entity is None else str(entity)
    print(f"Dashboard: {save_dashboard(str(project), entity, str(name))}")
