"""Fits under a Lightning version whose undocumented structures have changed."""

import pytest
import torch
from lightning import Trainer

from tests.learners.test_lightning import LOADER, QUIET, X, Y, create_solver, save_every_step
from w2s_torch import InputError, LinearProbe
from w2s_torch.learners import lightning_internals

pytestmark = pytest.mark.filterwarnings(r"ignore:::lightning\.")


@pytest.mark.parametrize("step", [1, 3, 5, 9])  # an epoch has 3 updates; the last has one batch
def test_fit_resumes_exactly_without_private_structures(step, tmp_path, monkeypatch):
    probe, settings = LinearProbe(create_solver()), {"accumulate_grad_batches": 3}
    expected = probe.clone().fit(X, Y, callbacks=[save_every_step(tmp_path)], **settings)
    monkeypatch.setattr(lightning_internals, "_DATA_SOURCE_ATTRIBUTE", "renamed")
    monkeypatch.setattr(lightning_internals, "_COUNTER_KEYS", ("renamed",))
    probe.fit(X, Y, ckpt_path=tmp_path / f"step={step}.ckpt", **settings)
    assert torch.equal(probe(X), expected(X))
    assert probe.curve == expected.curve


def test_users_trainer_is_refused_without_the_data_source(monkeypatch):
    monkeypatch.setattr(lightning_internals, "_DATA_SOURCE_ATTRIBUTE", "renamed")
    with pytest.raises(InputError, match=r"fit\(x, y, \*\*settings\)"):
        Trainer(enable_checkpointing=False, **QUIET).fit(LinearProbe(create_solver()), LOADER)


def test_users_trainer_without_a_loader_is_refused():
    with pytest.raises(InputError, match="needs a loader"):
        Trainer(enable_checkpointing=False, **QUIET).fit(LinearProbe(create_solver()))
