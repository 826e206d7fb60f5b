"""The figures of a sweep over models, and the CSV, LaTeX and PDF files of a report."""

import csv
import itertools
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from w2s_torch import InputError
from w2s_torch.reporting import tables, write_report
from w2s_torch.reporting.model_grid import find_model_grids
from w2s_torch.reporting.plots import model_figures
from w2s_torch.reporting.sweep import SweepSummary

ACCURACY = {"lab/tiny": 0.6, "lab/medium": 0.7, "lab/large": 0.9}
PGR = {("lab/tiny", "lab/medium"): 0.5, ("lab/tiny", "lab/large"): 0.2}
PGR |= {("lab/medium", "lab/large"): 0.9}


@pytest.fixture
def add_model_sweep(add_job, tmp_path):
    """Return a function that writes a job for each pair of models with weak ≤ strong."""

    def write_jobs(get_overrides=lambda weak, strong: {}):
        for weak, strong in itertools.combinations_with_replacement(ACCURACY, 2):
            low, high = ACCURACY[weak], ACCURACY[strong]
            overrides = {"data.weak.name": weak, "data.strong.name": strong}
            student = low + PGR.get((weak, strong), 0) * (high - low)
            add_job(overrides | get_overrides(weak, strong), low, student, high)
        return find_model_grids(SweepSummary.from_directory(tmp_path / "runs"))

    return write_jobs


def test_student_is_plotted_against_its_ceiling_for_each_teacher(add_model_sweep):
    axes = model_figures.plot_student_against_ceiling(add_model_sweep())
    lines = [line.get_xydata().round(6).tolist() for line in axes.lines if line.get_marker() == "o"]
    assert lines == [
        [[0.6, 0.6], [0.7, 0.65], [0.9, 0.66]],
        [[0.7, 0.7], [0.9, 0.88]],
        [[0.9, 0.9]],
    ]
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    assert "teacher tiny (60.0%)" in labels and "median PGR 0.50, of 3 pairs" in labels


def test_heat_map_has_each_pgr_at_its_pair_of_models(add_model_sweep):
    axes = model_figures.plot_pgr_heat_map(*add_model_sweep())
    names = [label.get_text() for label in axes.get_xticklabels()]
    assert names == [label.get_text() for label in axes.get_yticklabels()]
    assert names == ["tiny", "medium", "large"]
    cells = {text.get_position()[::-1]: text.get_text() for text in axes.texts}
    expected = {(0, 1): "0.50", (0, 2): "0.20", (1, 2): "0.90"}
    assert cells == expected | {(index, index): "undefined" for index in range(3)}


def test_settings_of_one_model_do_not_split_a_grid(add_model_sweep):
    (grid,) = add_model_sweep(lambda weak, strong: {"strong.solver.lr": ACCURACY[strong]})
    assert len(grid.cells) == 6


def test_methods_share_a_figure_and_datasets_do_not(add_model_sweep):
    for path, method in itertools.product("ab", ["plain", "confidence"]):
        grids = add_model_sweep(lambda *_: {"data.path": path, "method": method})  # noqa: B023
    assert [[grid.label for grid in batch] for batch in model_figures.batch_grids(grids)] == [
        [f"data.path={path} method={method}" for method in ("confidence", "plain")] for path in "ab"
    ]


def test_settings_tables_have_t_intervals_over_seeds(add_job, tmp_path):
    students = np.array([0.70, 0.71, 0.73])
    for seed, student in enumerate(students):
        add_job({"seed": seed}, student=student)
    directory = write_report(tmp_path / "runs").parent
    (row,) = pd.read_csv(directory / "settings.csv").to_dict("records")
    low, high = stats.ttest_1samp(students - 0.6, 0).confidence_interval()
    assert [row["seeds"], row["gain_low"], row["gain_high"]] == pytest.approx([3, low, high])
    assert [row["pgr_low"], row["pgr_high"]] == pytest.approx([low / 0.3, high / 0.3])
    assert f"$[{100 * low:+.2f}, {100 * high:+.2f}]$" in (directory / "settings.tex").read_text()


def test_model_names_are_escaped_in_every_file(add_job, tmp_path):
    names = ["=SUM(A1)", "[\\input{x} & $^_ 50%\n猫"]
    for name in names:
        add_job({"data.strong.name": name})
    directory = write_report(tmp_path / "runs").parent
    with (directory / "settings.csv").open(encoding="utf-8", newline="") as file:
        assert [row["data.strong.name"] for row in csv.DictReader(file)] == ["'=SUM(A1)", names[1]]
    latex = (directory / "settings.tex").read_text(encoding="utf-8")
    assert r"{[}\textbackslash{}input\{x\} \& \$\textasciicircum{}\_ 50\% 猫 & 1 &" in latex
    pdf_files = list(directory.glob("figures/*.pdf"))
    assert len(pdf_files) == (directory / "report.html").read_text(encoding="utf-8").count("<img")
    assert {"student_vs_ceiling", "pgr_heat_map"} <= {path.stem for path in pdf_files}
    assert all(path.read_bytes().startswith(b"%PDF") for path in pdf_files)


def test_sweep_without_a_ceiling_has_no_pgr_columns(add_job, tmp_path):
    accuracy = {"weak": 0.6, "student": 0.7, "ceiling": None, "strong_clean": None}
    entries = {"accuracy": accuracy, "pgr": None, "pgr_reliable": None, "spectrum": None}
    entries["reasons"] = {"pgr": "Skipped.", "gain_interval": "Exact."}
    for name in "ab":
        add_job({"data.strong.name": name}, entries=entries)
    page = write_report(tmp_path / "runs").read_text(encoding="utf-8")
    assert "<th>PGR" not in page and "<th>ceiling" not in page and "Skipped." in page
    assert "Ceiling" not in tables.format_latex_table(SweepSummary.from_directory(tmp_path))


def test_stale_figures_are_deleted_and_other_files_are_kept(add_job, tmp_path):
    jobs = [add_job({"data.m": m}, entries={"spectrum": None}) for m in (10, 20)]
    figures = write_report(tmp_path / "runs").parent / "figures"
    assert (figures / "gain.pdf").exists()
    (figures / "mine.pdf").write_text("mine")
    shutil.rmtree(jobs[1])
    write_report(tmp_path / "runs")
    assert not (figures / "gain.pdf").exists() and (figures / "mine.pdf").read_text() == "mine"


@pytest.mark.parametrize("name", ["settings.tex", "figures/arms.pdf"])
def test_existing_file_is_refused_before_anything_is_published(add_job, tmp_path, name):
    add_job({"seed": 0}, entries={"spectrum": None})
    path = tmp_path / "runs" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("mine")
    with pytest.raises(InputError, match="overwrite"):
        write_report(tmp_path / "runs")
    assert path.read_text() == "mine" and not (tmp_path / "runs/report.html").exists()
    assert not (tmp_path / "runs/figures/pgr_vs_teacher.pdf").exists()
