"""Input versions, headlines and PGR axes of a sweep report."""

import itertools
import json
import os
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from w2s_torch import InputError
from w2s_torch.evaluation.spectra import find_domain_violations
from w2s_torch.reporting import console, run_page, sweep_report, write_report
from w2s_torch.reporting.plots import sweep_figures
from w2s_torch.reporting.sweep import SweepSummary
from w2s_torch.theory import BiLevel

FILE = {"path": "rows.npz"}


def set_finish_time(directory, seconds):
    os.utime(directory / "result.json", (seconds, seconds))


def read_header(sweep):
    """Return the text of the sweep's page above its first section."""
    page = sweep_report.render_sweep_page(sweep, "runs", sweep_figures.SweepFigures())
    return re.sub(r"<[^>]*>", "", page[page.index("<header") : page.index("<h2")])


def test_jobs_on_different_inputs_are_not_pooled(add_job, tmp_path, capsys):
    for seed, (digest, student) in enumerate([("a" * 64, 0.98)] * 2 + [("b" * 64, 0.7)] * 2):
        job = add_job({"seed": seed}, student=student, entries={"inputs": digest}, data=FILE)
        set_finish_time(job, 1000 + seed)
    sweep = SweepSummary.from_directory(tmp_path / "runs")
    assert [
        (setting.format_label(), setting.metrics.accuracy["student"]) for setting in sweep.settings
    ] == [
        ("inputs=bbbbbbbb (latest)", 0.7),
        ("inputs=aaaaaaaa (earlier)", 0.98),
    ]
    assert "by 10.0 points" in sweep.headline.text and "98.0%" not in read_header(sweep)
    write_report(tmp_path / "runs")
    assert "aaaaaaaa (earlier), 2 jobs" in capsys.readouterr().out
    table = pd.read_parquet(tmp_path / "runs/runs.parquet")
    assert table.is_latest_input.tolist() == [False, False, True, True]


def test_input_change_between_different_settings_is_shown(add_job, tmp_path):
    for index, strong in enumerate(["ridge", "sgd"]):
        job = add_job({"strong": strong}, entries={"inputs": str(index)}, data=FILE)
        set_finish_time(job, 1000 + index)
    sweep = SweepSummary.from_directory(tmp_path / "runs")
    assert [setting.format_label() for setting in sweep.current_settings] == [
        "strong=sgd inputs=1 (latest)"
    ]


def test_sweep_over_files_has_no_earlier_input(add_job, tmp_path):
    for path, seed in itertools.product("ab", range(2)):
        add_job({"data.path": path, "seed": seed}, entries={"inputs": path})
    sweep = SweepSummary.from_directory(tmp_path / "runs")
    assert sweep.keys == ["data.path"] and len(sweep.current_settings) == 2
    assert sweep.describe_input_versions() is None


@pytest.mark.parametrize(
    ("change", "seed_counts"), [(None, [4]), ("label", [2, 2]), ("modification_time", [2, 2])]
)
def test_results_without_a_digest_are_separated_by_evidence(add_job, tmp_path, change, seed_counts):
    path = tmp_path / "rows.npz"
    path.touch()
    modified_at = 1001.5 if change == "modification_time" else 0
    os.utime(path, (modified_at, modified_at))
    for seed in range(4):
        job = add_job({"seed": seed}, data={"path": str(path)})
        rows = np.arange(seed, 20)
        labels = (rows % 2) ^ ((rows == 10) & (change == "label" and seed >= 2))
        table = pd.DataFrame({"row": rows, "split": "test", "label": labels})
        table.to_parquet(job / "predictions.parquet")
        set_finish_time(job, 1000 + seed)
    sweep = SweepSummary.from_directory(tmp_path / "runs")
    assert [len(setting.jobs) for setting in sweep.settings] == seed_counts
    assert sweep.current_settings[0].jobs[-1].name == "3"


def test_cards_name_their_setting_and_prefer_a_significant_gain(add_job, tmp_path):
    students = {"noisy": (0.6, 0.9, 0.99), "steady": (0.65, 0.651, 0.652)}
    for (kind, values), seed in itertools.product(students.items(), range(3)):
        add_job({"kind": kind, "seed": seed}, student=values[seed])
    header = read_header(SweepSummary.from_directory(tmp_path / "runs"))
    assert "At kind=steady: The student beat the teacher by 5.1 points" in header
    assert "65.1%" in header and "noisy" not in header


def test_student_at_chance_is_detected_in_results_without_the_flag(add_job, tmp_path):
    for seed in range(3):
        add_job({"kind": "learned", "seed": seed}, student=0.65 + seed / 1000)
        job = add_job({"kind": "constant", "seed": seed}, weak=0.05, student=1 / 3 + seed / 1000)
        summary = json.loads((job / "result.json").read_text())
        del summary["student_at_chance"], summary["predicted_classes"]
        (job / "result.json").write_text(json.dumps(summary))
    sweep = SweepSummary.from_directory(tmp_path / "runs")
    constant, learned = sweep.settings
    assert constant.metrics.gain_interval[0] > learned.metrics.gain
    assert constant.metrics.pgr_reliable is False and learned.metrics.pgr_reliable
    assert sweep.select_headline_setting() is learned
    assert re.search("beat the teacher in 1 of 2.*chance in 1", sweep.headline.text)
    assert re.search("constant.*at chance", console.format_sweep(sweep))


def test_sweep_headline_reports_fewer_predicted_classes(add_job, tmp_path):
    add_job({"seed": 0})
    add_job({"seed": 1}, entries={"predicted_classes": {"weak": 3, "student": 2}})
    text = SweepSummary.from_directory(tmp_path / "runs").headline.text
    assert "fewer classes than the teacher on 1 of 2 seeds" in text


def test_unreliable_pgr_does_not_set_the_axis(add_job, tmp_path):
    def draw_pgr_axes():
        figures = sweep_figures.plot_sweep(SweepSummary.from_directory(tmp_path / "runs")).by_kind
        return figures["pgr"][0].axes[0], figures["pgr_vs_teacher"][0].axes[0]

    for m, student in ((10, 0.65), (20, 0.7)):
        add_job({"data.m": m}, student=student)
    expected = [axes.get_ylim() for axes in draw_pgr_axes()]
    add_job({"data.m": 30}, student=0.3, ceiling=0.601)
    for axes, limits in zip(draw_pgr_axes(), expected, strict=True):
        assert axes.get_ylim() == limits
        assert [line.get_ydata()[0] for line in axes.lines if line.get_marker() == "v"] == [
            limits[0]
        ]


def test_report_replaces_a_users_page_only_with_overwrite(add_job, tmp_path):
    add_job({"seed": 0})
    page = tmp_path / "runs/report.html"
    page.write_text("<p>My notes</p>")
    with pytest.raises(InputError, match="overwrite"):
        write_report(page.parent)
    assert page.read_text() == "<p>My notes</p>"
    assert "<h1>" in write_report(page.parent, overwrite=True).read_text(encoding="utf-8")


def test_domain_violations_agree_with_the_bilevel_model():
    for p, q, r in itertools.product([0.9, 1, 1.5], [0, 0.4, 1.2], [0, 0.5, 1, 1.36]):
        if find_domain_violations({"p": p, "q": q, "r": r}):
            with pytest.raises(InputError):
                BiLevel(p, q, r)
        else:
            BiLevel(p, q, r)


@pytest.mark.parametrize(("r", "is_outside"), [(0.5, False), (1.36, True)])
def test_page_marks_exponents_outside_the_domain(result, r, is_outside):
    view = result.summary.spectrum["strong"]
    view = view | {"bilevel": view["bilevel"] | {"p": 2.0, "q": 0.3, "r": r}}
    page = run_page.render_run_page(replace(result.summary, spectrum={"strong": view}))
    assert ("which requires 0 ≤ r &lt; 1." in page) == is_outside


def test_sweep_summary_prints_warnings_before_more_frequent_notes(add_job, tmp_path):
    notes = [f"Message {index}." for index in range(4)]
    add_job({"seed": 0}, entries={"notes": notes})
    add_job({"seed": 1}, entries={"notes": [*notes, "Warning: Unequal sizes."]})
    text = console.format_sweep(SweepSummary.from_directory(tmp_path / "runs"))
    assert "Warning: Unequal sizes. (1 job)" in text and "Message" not in text
