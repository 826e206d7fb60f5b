"""`w2s-predict`: label new rows with a saved student."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
lazy import pyarrow as pa

from w2s_torch.cli.components import find_unused_reader_settings
from w2s_torch.cli.launch import create_settings, launch_command
from w2s_torch.utils.errors import check_choice
from w2s_torch.utils.write_policy import WritePolicy
lazy from w2s_torch.data.io.arrow_columns import make_label_column, make_probability_column
lazy from w2s_torch.data.io.label_writing import check_label_format, write_labels
lazy from w2s_torch.evaluation.predictions import Predictions
lazy from w2s_torch.inference.inputs import list_input_columns, read_inference_rows
lazy from w2s_torch.inference.student import load_student
lazy from w2s_torch.reporting.run_files import STUDENT
lazy from w2s_torch.sources.real import require_existing_path


def main() -> None:
    """Run the `w2s-predict` command."""
    launch_command("predict", run_job)


def run_job(config: DictConfig) -> None:
    """Write a record for each input row: `row`, its `id` if it has one, and `student`."""
    settings = create_settings(config)
    for key in (
        "model",
        "input",
        "output",
        "overwrite",
        "save_probs",
        "header",
        "encoding",
        "encoder",
    ):
        settings.read(key)
    model = require_existing_path("model", config.model, "the output directory of a run")
    input_path = require_existing_path(
        "input", config.input, "embeddings, a table of texts, or a directory of images"
    )
    output = Path(str(config.output)).expanduser()
    check_label_format(output)
    check_choice("save_probs", config.save_probs, (True, False))
    policy = WritePolicy("w2s-predict", config.overwrite, [input_path, model / STUDENT])
    policy.check_file(output)

    student = load_student(model, encoder=config.encoder)
    columns = settings.read("columns", _find_unused_columns(config.columns, student))
    if "kind" not in (student.view or {}):
        settings.mark_unused("encoder", "the student was trained on embeddings")
    for key, reason in find_unused_reader_settings(input_path).items():
        settings.mark_unused(key, reason)
    settings.check_unused()
    rows, ids = read_inference_rows(student, input_path, columns, config.encoding, config.header)
    scores = student.compute_scores(rows)
    predictions = Predictions.from_scores(student, scores)
    table = {"row": pa.array(range(len(scores)), pa.int64())} | ({} if ids is None else {"id": ids})
    table["student"] = make_label_column(student.task, predictions.class_indices)
    if config.save_probs:
        table["student_probs"] = make_probability_column(predictions.probabilities)
    with policy.write_file(output) as temporary_path:
        escaped_count = write_labels(temporary_path, pa.table(table))
    print(f"Labeled {len(scores):,} rows in {output}")
    if escaped_count:
        print(
            f"{escaped_count:,} cells are prefixed with ' so that a spreadsheet does not evaluate "
            "them. A .parquet or .jsonl output stores them unchanged."
        )


def _find_unused_columns(names: Iterable[str], student: Any) -> dict[str, str]:
    """Return the column settings that `student` does not read."""
    used = list_input_columns(student)
    reason = f"this student reads the columns {', '.join(used)}"
    return {name: reason for name in names if name not in used}
