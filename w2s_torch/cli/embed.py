"""`w2s-embed`: encode a data set into an embeddings file."""

from omegaconf import DictConfig

from w2s_torch.cli.components import read_source
from w2s_torch.cli.config_groups import register_learners
from w2s_torch.cli.job_outputs import create_policy
from w2s_torch.cli.launch import create_settings, launch_command
from w2s_torch.utils.errors import InputError
lazy from w2s_torch.data.io.embedding_writing import check_output, write_embeddings
lazy from w2s_torch.sources.raw import RawSource


def main() -> None:
    """Run the `w2s-embed` command."""
    register_learners()
    launch_command("embed", run_job)


def run_job(config: DictConfig) -> None:
    """Encode the rows, write the file, and print the shape of each array."""
    settings = create_settings(config)
    source = read_source(settings)
    if not isinstance(source, RawSource):
        raise InputError(
            "This data has no images or texts to encode. "
            "Choose data=digits, mnist, fashion_mnist, cifar10, image_folder, text or sciq."
        )

    settings.read("overwrite")
    policy = create_policy(config, "w2s-embed")
    output = check_output(str(settings.read("output")), policy)
    settings.check_unused()
    arrays, view = source.export()
    if "weak" not in arrays:
        settings.mark_unused("data.weak", "the data has the teacher's outputs")
        settings.check_unused()
    write_embeddings(output, arrays, view, policy)
    shapes = ", ".join(f"{name} {list(values.shape)}" for name, values in arrays.items())
    print(f"Saved {shapes} in {output}")
