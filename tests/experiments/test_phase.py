from importlib.resources import files

import pandas as pd
import pytest
from hydra import compose, initialize_config_module
from matplotlib.figure import Figure
from omegaconf import OmegaConf

from tests.theory.literal import make_ensemble
from w2s_torch import theory
from w2s_torch.experiments.phase import PhaseStudy
from w2s_torch.reporting.plots.phase_curves import plot_curves
from w2s_torch.reporting.plots.phase_legends import Series
from w2s_torch.theory.phase.axis import AXIS_KEYS, Axis
from w2s_torch.theory.phase.grid import ParameterGrid
from w2s_torch.theory.phase.spectrum_and_tail import GramSpectrumJob, TailProbabilityJob
from w2s_torch.theory.settings import ProcedureSettings

EXPERIMENTS = sorted(
    path.name[:-5] for path in (files("w2s_torch.conf") / "phase_experiment").iterdir()
)
STRONG, WEAK = {"p": 3, "q": 1.8, "r": 0.2}, {"p": 2, "q": 1.45, "r": 0.15}


def compose_settings(experiment):
    with initialize_config_module("w2s_torch.conf", version_base="1.3"):
        settings = OmegaConf.to_container(compose("phase", [f"phase_experiment={experiment}"]))
    del settings["logger"]
    return settings


def test_diagram_table_has_status_interval_and_both_verdicts(run_cli):
    result = run_cli("w2s-phase", "x.values=[1,1.4,3.05]", "y.values=[1.2,1.45,1.9]", "trials=8")
    table = pd.read_csv(result.output_directory / "phase.csv").query("arm == 'student'")
    status = table.set_index(["u", "weak.q"])["status"]
    assert [status[1.4, 1.45], status[3.05, 1.45], status[1.4, 1.9]] == [
        "simulated",
        "predicted",
        "invalid",
    ]
    cell = table[(table["u"] == 1.4) & (table["weak.q"] == 1.45)].iloc[0]
    expected = theory.simulate(
        make_ensemble(STRONG.values(), WEAK.values()), 1e9, u=1.4, trials=8
    ).student
    assert cell["accuracy"] == pytest.approx(expected.mean())
    assert cell["accuracy_high"] - cell["accuracy"] == pytest.approx(
        2.3646 * pd.Series(expected).sem(), rel=1e-3
    )
    assert list(cell[["u_derived", "u_published", "theorem", "derived"]]) == [
        1.2,
        1.6,
        "failure",
        "success",
    ]
    assert cell["u_clean"] == 1
    assert "In 1 of the cells, the paper's theorem predicts failure" in result.out
    assert (result.output_directory / "phase.png").read_bytes().startswith(b"\x89PNG")
    assert (result.output_directory / "phase.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("key", AXIS_KEYS)
def test_every_axis_key_has_default_range(key):
    labels = {"k": {}, "t": {}, "correlation": {"k": 2}}
    options = {"labels": "multilabel", **labels[key]} if key in labels else {}
    model = ProcedureSettings(
        strong=STRONG, weak=WEAK, n=10**7, student="ridge" if key == "alpha" else "mni", **options
    )
    table = ParameterGrid(model, Axis(key, steps=4), arms=["student"], trials=0).compute_table()
    assert table[key].nunique() == 4 and table["accuracy_predicted"].notna().sum() >= 3


def test_region_boundaries_match_thresholds():
    regions = ParameterGrid(
        ProcedureSettings(strong=STRONG, weak=WEAK), Axis("u")
    ).compute_regions()
    for name, threshold in (("derived", 1.2), ("published", 1.6)):
        assert regions["u"][regions[name] > 0].min() == pytest.approx(threshold, abs=0.01)
    assert regions["u"][regions["inside"] > 0].max() == pytest.approx(2, abs=0.01)
    disputed = regions["u"][regions["disputed"] > 0]
    assert (disputed.min(), disputed.max()) == pytest.approx((1.2, 1.6), abs=0.01)


@pytest.mark.parametrize("whitened", [False, True])
def test_curve_shows_derived_verdict_when_its_threshold_is_off_axis(whitened):
    model = ProcedureSettings(strong=STRONG, weak=WEAK, whitened=whitened)
    grid = ParameterGrid(model, Axis("u", values=[1.4, 1.9]), arms=["student"], trials=0)
    axes = Figure().add_subplot()
    plot_curves(axes, [Series(grid.compute_table(), "", "accuracy")], "u", grid.compute_regions())
    labels = [artist.get_label() for artist in axes.patches]
    assert any("derived: success" in label for label in labels) == (not whitened)


def test_regimes_experiment_uses_published_exponents(run_cli):
    overrides = "x.range=[2.8,3.6] x.steps=2 y.range=[0.85,1.65] y.steps=2 trials=2"
    result = run_cli("w2s-phase", "experiment=regimes", *overrides.split())
    table = pd.read_csv(result.output_directory / "phase.csv").set_index("panel")
    for panel, thresholds in {"first": (1.1, 1.0), "second": (0.6, 0.6)}.items():
        cells = table.loc[panel]
        assert set(cells["status"]) == {"simulated"}
        assert set(zip(cells["u_published"], cells["u_derived"], strict=True)) == {thresholds}
    first = table.loc["first"]
    assert list(first["accuracy"] > 0.75) == list(first["theorem"] == "success") == [0, 1, 0, 1]


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_every_experiment_is_valid_and_in_help(experiment, run_cli):
    study = PhaseStudy.from_settings(compose_settings(experiment))
    assert len(study.panels) >= 2 and experiment in run_cli("w2s-phase", "--help").out


def test_small_n_experiment_matches_panel_verdicts(run_cli):
    output_directory = run_cli("w2s-phase", "experiment=small_n", "x.steps=2").output_directory
    table = pd.read_csv(output_directory / "phase.csv")
    for panel, rows in table.groupby("panel"):
        assert set(rows["theorem"]) == set(rows["derived"]) == {panel.split("_")[1]}
    last = table[table["m"] == table["m"].max()].set_index(["panel", "arm"])["accuracy"]
    assert last["averaging_success", "student"] > last["mni_success", "student"]
    assert last["mni_success", "student"] > last["mni_success", "weak"] + 0.1


def test_gram_tail_and_multiclass_panels(tmp_path, monkeypatch):
    monkeypatch.setattr("w2s_torch.theory.phase.spectrum_and_tail._TAIL_SAMPLE_COUNT", 1000)
    classes = {"labels": "multiclass", "n": 1e4, "x": {"key": "k", "values": [2, 3]}, "trials": 2}
    panels = {
        "gram": {"kind": "gram", "n": 10, "title": "$5 or $6"},
        "tail": {"kind": "tail", "rho": 0.5, "delta": 0},
        "classes": {**classes, "y": {"key": None}, "metric": "argmax_accuracy"},
    }
    settings = compose_settings("sharpening") | {"panels": panels}
    table, figures = PhaseStudy.from_settings(settings).run(tmp_path)
    assert set(table["panel"]) == set(panels) and all(path.stat().st_size for path in figures)


def test_pca_finds_the_spike_only_above_q_plus_r():
    def compute_spectrum(u):
        return GramSpectrumJob(
            ProcedureSettings(
                strong={"p": 4, "q": 1.4, "r": 0}, weak={"p": 2, "q": 1, "r": 0}, n=20, u=u
            )
        ).compute_table()

    flat, spiked = compute_spectrum(0.6), compute_spectrum(2.1)
    assert flat["eigenvalue"].between(0.9, 1.3).all() and flat["pca_share"][0] < 0.2
    assert spiked["eigenvalue"][0] > 5 and spiked["pca_share"][0] > 0.8


def test_monte_carlo_matches_exact_tail(monkeypatch):
    monkeypatch.setattr("w2s_torch.theory.phase.spectrum_and_tail._TAIL_SAMPLE_COUNT", 50_000)
    table = TailProbabilityJob(0.5, 0.5).compute_table().dropna()
    width = table["sampled_high"] - table["sampled_low"]
    assert len(table) > 8 and ((table["sampled"] - table["exact"]).abs() < width).all()


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ("x.key=p", "x.key"),
        ("x=u", "x.key=u"),
        ("x.key=weak.q", "y.key=null"),
        ("x.range=[1]", "x.range"),
        ("x.steps=1", "x.steps"),
        ("x.steps=1000 y.steps=1000", "x.steps"),
        ("u=1.5", "left null"),
        ("strong.q=3", "strong.q + strong.r"),
        ("student=ridge", "alpha"),
        ("alpha=3", "student=ridge"),
        ("metric=exact_match", "labels=multilabel"),
        ("trials=-1", "trials"),
        ("+trails=5", "trails"),
        ("+x.stop=5", "x.stop"),
        ("y=null", "y.key=null"),
        ("experiment=regimes y.key=null", "two axes"),
        ("experiment=none", "sharpening"),
        ("experiment=tail +panels.ratio.rh=1", "panels.ratio.rh"),
    ],
)
def test_invalid_override_error_names_key(run_cli, overrides, expected_text):
    result = run_cli("w2s-phase", *overrides.split(), check=False)
    assert result.code and expected_text in result.err and len(result.err.splitlines()) <= 2
