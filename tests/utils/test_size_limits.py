"""Input beyond a limit of docs/limits.md is refused with its size, and a way to reduce it."""

import errno
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from w2s_torch import Choices, FineTune, InputError, NTKHead, W2SData
from w2s_torch.learners import LoRA, Pretrained
from w2s_torch.solvers import Ridge
from w2s_torch.theory import forecast_accuracy, rank_teachers
from w2s_torch.utils import memory
from w2s_torch.utils.files import write_torch_file


@pytest.fixture
def limit_memory(monkeypatch):
    def set_limit(byte_count):
        monkeypatch.setattr(memory, "_MIN_CHECKED_BYTES", 0)
        monkeypatch.setattr(memory, "get_available_memory", lambda device=None: byte_count)

    return set_limit


def test_choice_count_is_limited(limit_memory):
    assert Choices(torch.zeros(2, 1024, 1)).shape == (2, 1024, 1)
    with pytest.raises(InputError, match="Row 1 has 1,025 choices, and the limit is 1,024"):
        Choices([["a", "b"], list(map(str, range(1025)))])
    limit_memory(10_000)
    with pytest.raises(InputError, match="100 rows, each padded to 4 choices"):
        Choices(torch.zeros(100, 4, 1))


def test_votes_are_refused_before_they_are_made_dense():
    x, votes = np.arange(1000.0)[:, None], sparse.csr_array((1000, 10**9))
    with pytest.raises(InputError, match=r"weak_votes of shape \[1000, 1000000000\].*weak_label"):
        W2SData.from_arrays(strong=x, weak_votes=votes)


def test_series_of_lists_gives_the_votes_of_an_array():
    x, votes = np.arange(30.0)[:, None], np.arange(90).reshape(30, 3) % 2
    actual, expected = (
        W2SData.from_arrays(strong=x, weak_votes=values).pool.source_outputs
        for values in (pd.Series(votes.tolist()), votes)
    )
    assert torch.equal(actual, expected)


def test_forecast_and_ranking_are_limited(limit_memory):
    x, y = torch.arange(100.0)[:, None], torch.arange(100) % 2
    limit_memory(10_000)
    with pytest.raises(InputError, match=r"pool of shape \[100, 100\].*fewer rows"):
        forecast_accuracy(x @ x.T, y, x @ x.T, y, sizes=[10], penalties=[1], kernel=True)
    with pytest.raises(InputError, match="3 teachers on 100 rows"):
        rank_teachers(x, dict.fromkeys("abc", y))


def test_pretrained_learners_are_limited(limit_memory, models):
    texts, y, name = ["good film", "bad plot"] * 50, [1, 0] * 50, models / "gpt2"
    file_size = (name / "model.safetensors").stat().st_size
    limit_memory(file_size // 2)
    with pytest.raises(InputError, match=r"float32 weights of .*gpt2.*smaller model"):
        FineTune(Pretrained(name)).fit(texts, y)
    limit_memory(file_size)
    with pytest.raises(InputError, match=r"optimizer state of .*finetune_lora"):
        FineTune(Pretrained(name)).fit(texts, y)
    with pytest.raises(InputError, match=r"n=100\b.*finetune_lora"):
        NTKHead(Pretrained(name, lora=LoRA()), Ridge()).fit(texts, y)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_torch_file_reports_a_full_disk():
    with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
        write_torch_file(Path("/dev/full"), torch.zeros(100_000))
