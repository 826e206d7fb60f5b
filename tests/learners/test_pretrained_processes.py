"""Fits of pretrained models that outlive their process."""

import signal

import torch
from lightning.pytorch.callbacks import LambdaCallback
from safetensors.torch import load_file

from tests.learners.test_lightning import save_every_step
from tests.learners.test_pretrained import TEXTS, Y, create_solver
from tests.sweeps.helpers import start_python, wait_for_exit
from w2s_torch import FineTune, Learner
from w2s_torch.learners import LoRA, Pretrained

SCRIPT = """
import os, signal, sys
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from safetensors.torch import save_file
from w2s_torch import Learner

def kill_in_fifth_update(trainer, *_):
    if trainer.global_step == 4:
        os.kill(os.getpid(), signal.SIGKILL)

texts, learner = sys.argv[1:], Learner.load("student.safetensors")
save_file({"scores": learner(texts)}, "scores.safetensors")
callbacks = [
    ModelCheckpoint(".", "{step}", every_n_train_steps=1),
    LambdaCallback(on_before_optimizer_step=kill_in_fifth_update),
]
learner.fit(texts, [row % 3 for row in range(len(texts))], callbacks=callbacks)
"""


def test_new_process_restores_a_lora_student_and_its_killed_fit_resumes(models, tmp_path):
    model = Pretrained(models / "gpt2", LoRA(rank=2), dropout=True)
    expected = FineTune(model, create_solver(warmup=0.3)).fit(TEXTS, Y)  # 3 updates in an epoch
    expected.save(tmp_path / "student.safetensors")
    assert all("lora_" in name or name.startswith("head.") for name in expected.fitted)

    wait_for_exit(start_python("-c", SCRIPT, *TEXTS, cwd=tmp_path), -signal.SIGKILL)
    assert torch.equal(load_file(tmp_path / "scores.safetensors")["scores"], expected(TEXTS))

    steps = []
    recorder = LambdaCallback(on_train_batch_start=lambda t, *_: steps.append(t.global_step))
    resumed = expected.clone()
    resumed.fit(TEXTS, Y, ckpt_path=tmp_path / "step=4.ckpt", callbacks=[recorder])
    assert steps == [4, 5]
    assert torch.equal(resumed(TEXTS), expected(TEXTS))
    assert resumed.curve == expected.curve


def test_whole_model_resumes_mid_epoch_with_its_embeddings(models, tmp_path):
    learner = FineTune(Pretrained(models / "bert"), create_solver())
    expected = learner.clone().fit(TEXTS, Y, callbacks=[save_every_step(tmp_path)])
    learner.fit(TEXTS, Y, ckpt_path=tmp_path / "step=4.ckpt")
    assert torch.equal(learner(TEXTS), expected(TEXTS))
    restored = Learner.load_from_checkpoint(tmp_path / "step=6.ckpt")
    assert torch.equal(restored(TEXTS), expected(TEXTS))
