"""`experiment=bridge_pretrained`, against a separate run of one of its students."""

import json

import pandas as pd
import pytest

from tests.loop.methods.test_derived_features import TEXTS, Y


def test_table_matches_a_single_run_and_uses_the_best_ceiling(run_cli, models):
    weak_label = Y.copy()
    weak_label[::4] = (Y[::4] + 1) % 3
    pd.DataFrame({"text": TEXTS, "label": Y, "weak_label": weak_label}).to_csv("texts.csv")
    data = f"data=text data.path=texts.csv data.m=64 data.strong.name={models / 'gpt2'}".split()
    run = run_cli("w2s", "experiment=bridge_pretrained", "trainer.max_epochs=1", *data)
    table = pd.read_csv(run.output_directory / "bridge.csv", index_col="head")
    assert list(table.index) == ["theory", "probe", "ntk", "lora", "full", "relabel"]
    assert (run.output_directory / "bridge.png").exists()
    assert table["student"]["theory"] == pytest.approx(table["student"]["probe"], abs=0.1)
    gap = table["ceiling"].max() - table["weak"]
    assert list(table["pgr"]) == pytest.approx(list((table["student"] - table["weak"]) / gap))
    assert table["pgr_reliable"].dtype == bool and not table["pgr_reliable"].any()  # 32 test rows

    single = run_cli("w2s", "strong=ntk_lora", "arms=[weak,student,ceiling]", *data)
    accuracy = json.loads((single.output_directory / "result.json").read_text())["accuracy"]
    for arm in ("weak", "student", "ceiling"):
        assert table[arm]["ntk"] == pytest.approx(accuracy[arm])
