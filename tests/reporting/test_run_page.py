import html
import json
import re
import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from w2s_torch import Auto, Choices, LinearProbe, W2SData, weak_to_strong
from w2s_torch.evaluation.summary import TaskSummary
from w2s_torch.loop.methods.auto.candidates import CANDIDATE_NAMES
from w2s_torch.reporting import console, formatting, headlines, pages, run_page
from w2s_torch.reporting.candidates import describe_candidate
from w2s_torch.reporting.plots import run_figures
from w2s_torch.reporting.summary_values import compute_error_rates
from w2s_torch.solvers import Ridge


def run_on_arrays(**arrays):
    data = W2SData.from_arrays(**arrays)
    weak = LinearProbe(Ridge(alpha=1.0)) if "weak" in arrays else None
    return weak_to_strong(data, weak, LinearProbe(Ridge(alpha=1.0)))


@pytest.mark.parametrize(
    ("gain", "interval", "exact", "outcome", "phrase"),
    [
        (0.03, [0.01, 0.05], False, "better", "beat the teacher by 3.0 points"),
        (-0.004, [-0.007, -0.001], False, "worse", "behind the teacher by 0.40 points"),
        (0.03, [0.0, 0.05], False, "inconclusive", "not significant"),
        (0.03, None, True, "inconclusive", "On this one seed"),
        (0.0, [-0.01, 0.01], False, "inconclusive", "ties"),
        (None, None, False, "inconclusive", "not compared"),
    ],
)
def test_headline_is_significant_only_if_the_interval_excludes_zero(
    gain, interval, exact, outcome, phrase
):
    headline = headlines.describe_gain(gain, interval, exact)
    assert headline.outcome == outcome and phrase in headline.text


def test_saved_page_is_self_contained_and_starts_with_the_gain(result, tmp_path, read_figure_texts):
    page = (result.save(tmp_path) / "report.html").read_text(encoding="utf-8")
    assert f"{100 * abs(result.gain):.1f} points" in re.search("<h1>(.*)</h1>", page)[1]
    assert f"{result.accuracy['ceiling']:.1%}" in page
    assert "<script" not in page and "&lt;script&gt;" in page
    assert not re.search(r'(src|href)="(?!data:)|url\(|@import', page)
    labels = {text for figure in read_figure_texts(page) for text in figure}
    assert {"test accuracy", "optimizer step", "penalty"} <= labels


def test_failed_page_leaves_the_previous_run_unchanged(result, tmp_path, monkeypatch):
    expected = (result.save(tmp_path) / "result.json").stat().st_mtime_ns
    monkeypatch.setattr(pages, "write_html", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        result.save(tmp_path)
    assert (tmp_path / "result.json").stat().st_mtime_ns == expected


def test_error_rates_match_the_predictions(result):
    rows = result.predictions().to_pandas().query("split == 'test'")
    weak, student = rows.weak != rows.label, rows.student != rows.label
    masks = {"fixed": weak & ~student, "copied": weak & student, "added": ~weak & student}
    assert compute_error_rates(result.summary) == pytest.approx(
        {k: v.mean() for k, v in masks.items()}
    )


def test_arms_figure_shows_each_accuracy(result):
    axes = run_figures.plot_arms(result.summary)
    points = [line.get_xydata()[0] for line in axes.lines if len(line.get_xdata()) == 1]
    names = [label.get_text() for label in axes.get_yticklabels()]
    plotted = {names[int(index)]: value for value, index in points}
    assert plotted == {formatting.format_arm(arm): value for arm, value in result.accuracy.items()}


def test_page_gives_the_reason_for_an_undefined_gain(arrays):
    summary = run_on_arrays(strong=arrays["strong"], weak_label=arrays["label"]).summary
    page = run_page.render_run_page(summary)
    assert "not compared" in page and html.escape(summary.reasons["gain"]) in page
    assert "None" not in re.sub(r'src="[^"]*"', "", page)


def test_multilabel_page_has_a_row_for_each_label(arrays):
    x = arrays["strong"]
    summary = run_on_arrays(
        weak=x[:, :2], strong=x, label=x[:, :3] > 0, classes=["a", "<b>", "c"]
    ).summary
    page = run_page.render_run_page(summary)
    assert "exact match" in page and '<td class="text">&lt;b&gt;</td>' in page


def test_page_size_is_bounded_for_many_classes_and_long_curves(result):
    curve = [
        {"step": step, "loss": 1 + np.sin(step), "test_accuracy": np.cos(step)}
        for step in range(20_000)
    ]
    task = TaskSummary(kind="multiclass", classes=list(range(1000)))
    page = run_page.render_run_page(replace(result.summary, task=task, curves={"student": curve}))
    assert "and 960 more" in page and len(page) < 180_000


def test_command_on_the_page_reproduces_the_run(run_cli, arrays):
    np.savez("my rows (1).npz", **arrays)
    overrides = ("data=file", "data.path=my rows (1).npz", "weak=ridge", "strong=sgd", "seed=3")
    first = run_cli("w2s", *overrides).output_directory
    page = (first / "report.html").read_text(encoding="utf-8")
    command = html.unescape(re.search('<pre class="command">(.*)</pre>', page)[1])
    second = run_cli(*shlex.split(command)).output_directory
    original, repeated = (json.loads((run / "result.json").read_text()) for run in (first, second))
    assert first != second and (original["config"], original["accuracy"]) == (
        repeated["config"],
        repeated["accuracy"],
    )

    for arm in ("student", "ceiling", "strong_clean"):
        curve = pd.read_csv(first / "curves" / f"{arm}.csv")
        assert curve.step.tolist() == [point["step"] for point in original["curves"][arm]]
        assert curve.loss.tolist() == pytest.approx(
            [point["loss"] for point in original["curves"][arm]]
        )
    path = pd.read_csv(first / "curves/weak_penalty.csv")
    chosen = original["arms"]["weak"]["report"]["alpha"]
    assert path.penalty[path.held_out_loss.idxmin()] == pytest.approx(chosen)


def test_test_curves_plot_the_evaluated_steps_only(result):
    curve = [{"step": step, "epoch": step / 4, "loss": 1 / step} for step in range(1, 7)]
    curve[2] |= {"test_accuracy": 0.8, "teacher_agreement": 0.7}
    curve[5] |= {"test_accuracy": 0.6, "teacher_agreement": 0.9}
    assert "test_curves" not in result.figures()
    figures = run_figures.plot_run(replace(result.summary, curves={"student": curve}))
    lines = {
        line.get_label(): line.get_xydata()[:2] for line in figures["test_curves"].axes[0].lines
    }
    assert {label: points.tolist() for label, points in lines.items()} == {
        "student": [[3, 0.8], [6, 0.6]],
        "student, agreement": [[3, 0.7], [6, 0.9]],
        "teacher, final": [[3, result.accuracy["weak"]], [6, result.accuracy["weak"]]],
    }


def test_curves_without_steps_are_plotted_by_epoch():
    axes = run_figures.plot_training(
        {"student": [{"epoch": 1, "loss": 2}, {"epoch": 2, "loss": 1}]}
    )
    assert axes.get_xlabel() == "epoch" and axes.lines[0].get_xdata()[:2].tolist() == [1, 2]


def test_skipped_arms_are_named_without_a_warning(result):
    probe = LinearProbe(Ridge(alpha=1.0))
    summary = weak_to_strong(result.data, probe, probe, arms=["weak", "student"]).summary
    page = run_page.render_run_page(summary)
    assert "Ceiling: not fitted" in page and '<p class="note">PGR is undefined' in page
    assert 'class="warning"' not in page and '<td class="text">ceiling' not in page


def test_duplicate_test_rows_are_a_warning_and_other_messages_are_notes(arrays):
    summary = run_on_arrays(
        strong=np.tile(arrays["strong"], (2, 1)),
        label=np.tile(arrays["label"], 2),
        weak_label=np.tile(arrays["label"], 2),
    ).summary
    page, text = run_page.render_run_page(summary), console.format_summary(summary)
    assert re.search(r'class="warning">\d+ of the 350 test rows duplicate', page)
    assert re.search(r"\nWarning: \d+ of the 350 test rows duplicate", text)
    assert 'class="note">The given teacher' in page and "\nNote: The given teacher" in text


def test_every_auto_candidate_has_a_distinct_description(result):
    names = [f"{family}/{name}" for family in ("teacher", "joint") for name in CANDIDATE_NAMES]
    descriptions = set(map(describe_candidate, [*names, "clean/ridge", "clean/logistic"]))
    assert len(descriptions - {""}) == len(names) + 2
    x = np.random.default_rng(0).normal(size=(200, 2, 4))
    data = W2SData.from_arrays(
        weak=Choices(x[:, :, :2]), strong=Choices(x), label=x.sum(2).argmax(1)
    )
    choice_summary = weak_to_strong(data, strong=Auto("train"), arms=["weak", "student"]).summary
    assert all(map(describe_candidate, choice_summary.method["mixture"]))
    method = {"type": "Auto", "use_clean": "train", "mixture": {"joint/wide_8": 1.0}}
    assert "self-trained for 8" in run_page.render_run_page(replace(result.summary, method=method))
