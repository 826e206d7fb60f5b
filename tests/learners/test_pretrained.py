"""`FineTune(Pretrained(...))` on raw texts and images."""

import numpy as np
import peft
import pytest
import torch
import transformers
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close
from torch.utils.data import DataLoader

from tests.conftest import WORDS
from w2s_torch import FineTune, InputError, Learner
from w2s_torch.data.inputs import Texts
from w2s_torch.data.rows import RawRows
from w2s_torch.data.task import parse_targets
from w2s_torch.learners import LoRA, Pretrained
from w2s_torch.loop.runner import FitRunner
from w2s_torch.solvers import GradientDescent

RANDOM = np.random.default_rng(0)
Y = np.arange(22) % 3
TEXTS = [" ".join([*RANDOM.choice(WORDS[3:], RANDOM.integers(1, 7)), WORDS[y]]) for y in Y]
IMAGES = (200 * np.eye(3)[Y, None, None] + RANDOM.integers(50, size=(22, 8, 8, 3))).astype("u1")
pytestmark = pytest.mark.filterwarnings(r"ignore:::lightning\.")


def create_solver(**settings):
    defaults = {"optimizer": "adamw", "lr": 0.01, "epochs": 2, "batch_size": 8}
    return GradientDescent(**defaults | settings)


def test_short_last_update_is_the_mean_over_its_rows_as_in_a_padded_loop(models):
    solver = create_solver(optimizer="sgd", momentum=0, schedule="constant", batch_size=3, lr=0.1)
    head, batches = FineTune(Pretrained(models / "gpt2"), solver), []

    class RecordBatches(Callback):
        def on_train_batch_start(self, trainer, _, batch, __):
            batches.append((trainer.global_step, batch.indices.tolist()))

    head.fit(TEXTS, Y, accumulate_grad_batches=3, callbacks=[RecordBatches()], precision=32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "gpt2", pad_token="?")
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(
        models / "gpt2", num_labels=3, pad_token_id=0
    ).eval()
    torch.nn.init.zeros_(reference.score.weight)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)

    def compute_logits(texts):
        inputs = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
        return reference(**inputs).logits

    for update in range(6):
        rows = [row for step, batch in batches if step == update for row in batch]
        assert len(rows) == (4 if update % 3 == 2 else 9)
        optimizer.zero_grad()
        logits = compute_logits([TEXTS[row] for row in rows])
        torch.nn.functional.cross_entropy(logits, torch.tensor(Y[rows])).backward()
        optimizer.step()
    assert_close(head(TEXTS), compute_logits(TEXTS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "x"), [("llama", TEXTS), ("vit", IMAGES)])
def test_default_solver_learns_and_the_file_restores_the_scores(models, name, x, tmp_path):
    model = Pretrained(models / name)
    head = FineTune(model).fit(x, np.array(["a", "b", "c"])[Y], max_epochs=8)
    assert head.curve[0]["loss"] == pytest.approx(np.log(3))
    assert head.curve[-1]["loss"] < head.curve[0]["loss"]
    assert (head.predict(x) == np.array(["a", "b", "c"])[Y]).mean() > 0.8
    head.save(tmp_path / "head.safetensors")
    loaded = Learner.load(tmp_path / "head.safetensors")
    assert isinstance(loaded, FineTune) and loaded.describe()["head"] == "FineTune"
    assert torch.equal(loaded(x), head(x))


def test_lora_checkpoint_has_no_base_weight_and_resumes_exactly(models, tmp_path):
    model = Pretrained(models / "bert", LoRA(rank=2), dropout=True, gradient_checkpointing=True)
    checkpoint = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    settings = {"precision": "bf16-mixed", "gradient_clip_val": 0.5}
    expected = FineTune(model, create_solver()).fit(TEXTS, Y, callbacks=[checkpoint], **settings)
    path = tmp_path / "step=4.ckpt"
    resumed = FineTune(model, create_solver()).fit(TEXTS, Y, ckpt_path=path, **settings)
    assert torch.equal(resumed(TEXTS), expected(TEXTS))
    content = torch.load(path, weights_only=True)
    names = [*content["descent"]["parameters"], *content["state_dict"]["_extra_state"]["fitted"]]
    assert all("lora_" in name or "head." in name for name in names)
    assert torch.equal(
        Learner.load_from_checkpoint(tmp_path / "step=6.ckpt")(TEXTS), expected(TEXTS)
    )


def test_peft_loads_the_export_with_the_same_logits(models, tmp_path):
    head = FineTune(Pretrained(models / "gpt2", LoRA(rank=2)), create_solver()).fit(TEXTS, Y)
    head.save_pretrained(tmp_path)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        models / "gpt2", num_labels=3
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    inputs = tokenizer(TEXTS[:1], return_tensors="pt", return_token_type_ids=False)
    logits = peft.PeftModel.from_pretrained(base, tmp_path).eval()(**inputs).logits
    assert_close(logits, head(TEXTS[:1]), atol=1e-5, rtol=0)


def test_users_trainer_gives_the_same_fit(models):
    head = FineTune(Pretrained(models / "llama"), create_solver())
    expected = head.clone().fit(TEXTS, Y, precision=32)(TEXTS)
    loader = DataLoader(list(zip(TEXTS, Y, strict=True)), batch_size=5)
    trainer = Trainer(logger=False, enable_checkpointing=False, devices=1)
    trainer.fit(head, loader, loader)
    assert_close(torch.cat(trainer.predict(head, loader)), expected)


def test_runner_logs_progress_and_releases_the_network(models, capsys):
    task, targets = parse_targets(Y)
    runner, rows = FitRunner(task, {}), RawRows(Texts(TEXTS))
    head = FineTune(Pretrained(models / "llama"), create_solver())
    fitted = runner.fit("student", head, rows, targets)
    assert f"student: step 3/6, loss {fitted.curve[0]['loss']:.4f}" in capsys.readouterr().err
    assert not fitted._cache
    assert_close(runner.compute_scores(fitted, rows).cpu(), head.fit(TEXTS, Y)(TEXTS))
    assert not fitted._cache


def test_inputs_of_the_wrong_kind_are_refused(models):
    head = FineTune(Pretrained(models / "llama"), create_solver(epochs=1))
    with pytest.raises(InputError, match="texts or images, not features"):
        head.fit(np.eye(22), Y)
    head.fit([(text, WORDS[0]) for text in TEXTS], Y)
    with pytest.raises(InputError, match="fitted on texts"):
        head(IMAGES)
