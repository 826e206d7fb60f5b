"""`experiment=burns` and `experiment=eleutherai`: the model ladder."""

import errno
import json
import multiprocessing
import os
import random
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tests.sweeps.helpers import SimulatedKill, read_sweep_outputs, skip_html_rendering
from w2s_torch import FineTune, Learner
from w2s_torch.solvers import GradientDescent
from w2s_torch.sweeps.fit_cache import CacheEntry

TEXT_DATA = ("data=text", "data.path=reviews.csv", "data.m=16", "data.n_test=12")


@pytest.fixture
def run_ladder(run_cli, reviews, models, tmp_path):
    """Run a ladder of the tiny models `names`, without pages, into `ladder`."""
    pd.DataFrame({"text": reviews[0], "label": reviews[1]}).to_csv(tmp_path / "reviews.csv")

    def run(names, *overrides, experiment="burns", check=True):
        paths = ",".join(str(models / name) for name in names)
        arguments = (f"experiment={experiment}", f"study.models=[{paths}]", "hydra.run.dir=ladder")
        with skip_html_rendering():
            return run_cli("w2s", *arguments, *TEXT_DATA, *overrides, check=check)

    return run


@pytest.fixture
def fit_counts(monkeypatch):
    """Count the fits by arm. The fit with the index `fit_counts.killed_index` is killed."""
    counts, fit_targets = Counter(), Learner.fit_targets
    counts.killed_index = None

    def count_fit(self, *args, log_prefix="", **kwargs):
        if counts.total() == counts.killed_index:
            counts.killed_index = None
            raise SimulatedKill
        counts[log_prefix.rstrip("/")] += 1
        return fit_targets(self, *args, log_prefix=log_prefix, **kwargs)

    monkeypatch.setattr(Learner, "fit_targets", count_fit)
    return counts


def read_pairs(directory="ladder"):
    """Return each summary by the names of its weak and strong models."""
    summaries = [json.loads(path.read_text()) for path in Path(directory).glob("*/result.json")]
    return {
        tuple(
            Path(summary["config"]["data"][role]["name"]).name for role in ("weak", "strong")
        ): summary
        for summary in summaries
    }


def test_killed_ladder_resumes_and_fits_each_model_once_on_true_labels(run_ladder, fit_counts):
    names, rates = ["bert", "gpt2", "llama"], "+strong.solver.lr={gpt2:0.01}"
    fit_counts.killed_index = 5
    with pytest.raises(SimulatedKill):
        run_ladder(names, rates)
    assert len(read_pairs()) == 2
    outcome = run_ladder(names, rates)
    assert outcome.out.count("(kept)") == 2 and "[4] bert -> gpt2 started" in outcome.err
    assert fit_counts == {"weak": 3, "student": 3 * 4 // 2}

    pairs = read_pairs()
    assert set(pairs) == {(a, b) for index, a in enumerate(names) for b in names[index:]}
    for (weak, strong), summary in pairs.items():
        assert summary["curves"]["weak"] == pairs[weak, weak]["curves"]["ceiling"]
        assert summary["auc"]["ceiling"] == pairs[strong, strong]["auc"]["weak"]
        for role, arm, name in (("weak", "weak", weak), ("strong", "student", strong)):
            expected_lr, report = 0.01 if name == "gpt2" else 5e-5, summary["arms"][arm]["report"]
            assert (report["lr"], report["head_lr"]) == (expected_lr, 2 * expected_lr)
            assert summary["config"][role]["solver"]["lr"] == expected_lr
    assert len({pairs[name, name]["curves"]["weak"][-1]["loss"] for name in names}) == 3
    table = pd.read_csv("ladder/settings.csv")
    assert list(table)[:2] == ["data.weak.name", "data.strong.name"] and len(table) == 6


@pytest.mark.skipif(torch.cuda.is_available() or not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:Cannot save a fit", "ignore:.*multi-threaded")
def test_ladder_survives_sigkill_and_a_full_disk(run_ladder, monkeypatch):
    overrides = ("strong.module.dropout=true", "strong.solver.batch_size=8")
    monkeypatch.setattr(CacheEntry, "is_due", True)
    run_ladder(["gpt2"], *overrides)
    expected = read_sweep_outputs(Path("ladder").rename("uninterrupted"))
    sync, generator = os.fsync, random.Random(0)

    def run_until_fault(raise_fault):
        """Call `raise_fault` at each write, from a random one of the first fit's onward."""
        countdown = iter(range(generator.randint(1, 2)))

        def fsync(descriptor):
            if list(Path("ladder").glob(".fits/*/lock")) and next(countdown, None) is None:
                raise_fault()
            sync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            return run_ladder(["gpt2"], *overrides, check=False)

    def raise_disk_full():
        raise OSError(errno.ENOSPC, "No space left on device")

    def run_until_killed():
        torch.set_num_threads(1)  # a pool of threads does not survive a fork
        run_until_fault(lambda: signal.raise_signal(signal.SIGKILL))

    process = multiprocessing.get_context("fork").Process(target=run_until_killed)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    outcome = run_until_fault(raise_disk_full)
    assert outcome.code == 2 and f"Cannot write {Path('ladder').resolve()}" in outcome.err
    os.truncate("ladder/multirun.yaml", generator.randrange(100))  # Hydra's write is not atomic
    run_ladder(["gpt2"], *overrides)
    assert read_sweep_outputs("ladder") == expected
    assert not list(Path("ladder").rglob(".partial-*"))


def test_probes_share_true_label_fits_across_losses_and_with_a_longer_ladder(
    run_ladder, fit_counts
):
    overrides = ("strong=sgd", "strong.solver.epochs=2", "method=cross_entropy,confidence")
    run_ladder(["bert"], *overrides, "seed=0,1")
    assert fit_counts == {"weak": 2, "student": 4}
    run_ladder(["bert", "gpt2"], *overrides)
    assert fit_counts == {"weak": 2 + 1, "student": 4 + 4}
    table = pd.read_csv("ladder/settings.csv")
    assert list(table)[:3] == ["data.weak.name", "data.strong.name", "method"]
    assert list(table["seeds"]) == [2, 2, 1, 1, 1, 1]


def test_eleutherai_protocol_trains_adapters_and_fits_the_ceiling_on_the_pool(
    run_ladder, fit_counts
):
    run_ladder(["llama"], "data.m=20", "strong.solver.lr=0.002", experiment="eleutherai")
    assert fit_counts == {"weak": 1, "ceiling": 1, "student": 1}
    (summary,) = read_pairs().values()
    assert "ceiling_split" not in summary
    for arm in summary["arms"].values():
        assert arm["learner"]["settings"]["module"]["lora"]["alpha"] == 8
        assert (arm["report"]["lr"], arm["report"]["head_lr"]) == (0.002, 0.004)
        assert "best_epoch" in arm["report"]


def test_clean_ceiling_equals_strong_clean_and_notes_unequal_sizes(run_cli, file_data):
    overrides = ("weak=ridge", "strong=ridge", "ceiling_split=clean", "hydra.run.dir=run")
    assert "fitted on the 30 clean rows" in run_cli("w2s", *file_data, *overrides).out
    summary = json.loads(Path("run/result.json").read_text())
    assert (
        summary["arms"]["ceiling"] == summary["arms"]["strong_clean"] != summary["arms"]["student"]
    )


def test_one_output_at_twice_the_rate_equals_a_two_output_head_under_adam():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(24, 5, generator=generator, dtype=torch.float64)
    y, lr, epochs = (x[:, 0] > 0).long(), 0.01, 6

    def build_network(output_count):
        torch.manual_seed(0)
        layers = torch.nn.Linear(5, 4), torch.nn.Tanh(), torch.nn.Linear(4, output_count, False)
        torch.nn.init.zeros_(layers[-1].weight)
        return torch.nn.Sequential(*layers).double()

    reference = build_network(2)
    optimizer = torch.optim.Adam(reference.parameters(), lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(reference(x), y).backward()
        optimizer.step()
        scheduler.step()
    solver = GradientDescent(optimizer="adam", lr=lr, head_lr=2 * lr, epochs=epochs)
    scores = FineTune(build_network(1), solver).fit(x, y).compute_scores(x)
    np.testing.assert_allclose(scores, reference(x).detach().diff(), atol=1e-6)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("study.models=[]", "must be a list of model names"),
        ("study.models=gpt2", "must be a list of model names"),
        ("study.models=[a,a]", "names a model twice"),
        ("data.weak.name=tfidf", "conflicts with the ladder"),
        ("strong=auto", "Set weak=logistic"),
        ("weak.solver.alpha=1", "weak.solver.alpha"),
    ],
)
def test_invalid_ladder_is_refused(run_ladder, override, message):
    outcome = run_ladder(["bert"], "strong=ridge", override, check=False)
    assert outcome.code == 2 and message in outcome.err
    assert not read_pairs()
