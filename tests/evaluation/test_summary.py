import copy
import json
from pathlib import Path

import pytest

from w2s_torch import InputError
from w2s_torch.evaluation.summary import RunSummary

FORMATS = Path(__file__).parent.parent / "formats"
STORED_RESULTS = sorted(FORMATS.rglob("result.json"))


@pytest.fixture
def stored():
    return json.loads((FORMATS / "1/auto/result.json").read_text())


def test_every_stored_result_round_trips():
    assert len(STORED_RESULTS) >= 14
    for path in STORED_RESULTS:
        expected = json.loads(path.read_text())
        actual = RunSummary.from_dict(copy.deepcopy(expected)).to_dict()
        assert json.dumps(actual, sort_keys=True) == json.dumps(expected, sort_keys=True), path


def test_unknown_keys_and_explicit_nulls_round_trip(stored):
    stored |= {"auc": None, "extra": 1, "future": {"a": [1]}}
    stored["sizes"]["future"] = 2
    stored["all_test_rows"] = {"rows": 3, "accuracy": {}, "balanced_accuracy": {}, "auc": None}
    summary = RunSummary.from_dict(stored)
    assert summary.to_dict() == stored
    assert summary.auc is None and "auc" in summary
    assert summary.theory is None and "theory" not in summary


def test_keys_and_attributes_refer_to_the_same_values(stored):
    summary = RunSummary.from_dict(copy.deepcopy(stored))
    assert summary.sizes.n == summary["sizes"]["n"] == stored["sizes"]["n"]
    assert summary.arms["student"].report == stored["arms"]["student"]["report"]
    summary["config"] = {"seed": 3}
    summary["config"]["layer"] = 9
    summary.auc = {"student": 0.5}
    assert summary.config == {"seed": 3, "layer": 9} and summary["auc"] == {"student": 0.5}
    del summary["config"]
    assert summary.config is None and "config" not in summary


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"sizes": {"n": 1}}, "requires the keys m, n_test"), ({"task": 3}, "not int")],
)
def test_malformed_record_raises_input_error(stored, changes, message):
    with pytest.raises(InputError, match=message):
        RunSummary.from_dict(stored | changes)
