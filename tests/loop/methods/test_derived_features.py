"""`Relabel` and `KernelAuto`, against `Auto` on features that the tests compute themselves."""

import json
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from lightning import Callback
from torch.testing import assert_close

from tests.conftest import WORDS
from tests.models.test_tangent import compute_reference_gradients
from w2s_torch import FineTune, InputError, Learner, LinearProbe, NTKHead, W2SData, weak_to_strong
from w2s_torch.data.choices import Choices
from w2s_torch.data.rows import Rows
from w2s_torch.learners import LoRA, Pretrained
from w2s_torch.loop import (
    Auto,
    KernelAuto,
    Relabel,
    fit_student,
    fit_teacher,
    generate_pseudolabels,
)
from w2s_torch.loop.methods.auto import refits
from w2s_torch.models.features import LinearHeadNetwork
from w2s_torch.solvers import GradientDescent, Ridge, Squared

RANDOM = np.random.default_rng(0)
Y = RANDOM.integers(3, size=130)
TEXTS = [" ".join([*RANDOM.choice(WORDS[3:], 4), WORDS[y]]) for y in Y]
WEAK = np.eye(3)[Y] + 0.45 * RANDOM.normal(size=(len(Y), 3))
SOLVER = GradientDescent(optimizer="adamw", lr=0.003, epochs=1, batch_size=20)
pytestmark = pytest.mark.filterwarnings(r"ignore:::lightning\.")


@pytest.fixture(scope="module")
def data():
    return W2SData.from_arrays(weak=WEAK, strong=TEXTS, label=Y, n=30, n_test=20)


@pytest.fixture(scope="module")
def inputs(data):
    return generate_pseudolabels(data, fit_teacher(data))


def fit_auto(inputs, features, use_clean="select", keep_scales=False):
    pool, clean = (
        replace(split, strong=Rows(features[split.index], keep_scales=keep_scales))
        for split in (inputs.pool, inputs.clean)
    )
    return fit_student(replace(inputs, pool=pool, clean=clean), Auto(use_clean)).learner


def compute_features(directory, layer=-1):
    tokens = transformers.AutoTokenizer.from_pretrained(directory)(TEXTS, return_tensors="pt")
    with torch.no_grad():
        model = transformers.AutoModel.from_pretrained(directory)
        states = model(tokens["input_ids"], output_hidden_states=True).hidden_states
    return states[(len(states) - 1) // 2 if layer == "middle" else layer].mean(1)


def test_relabel_trains_on_auto_and_ends_with_auto(models, inputs, tmp_path):
    labels, first_scores = {}, {}

    class RecordBatches(Callback):
        def on_train_batch_start(self, trainer, learner, batch, _):
            indices = batch.indices.tolist()
            labels.update(zip(indices, batch.targets.values, strict=True))
            if not trainer.global_step:
                first_scores.update(zip(indices, learner.descent.scorer(batch.inputs), strict=True))

    strong = FineTune(Pretrained(models / "bert"), SOLVER)
    fit = fit_student(inputs, strong, method=Relabel(), callbacks=[RecordBatches()])
    frozen, middle = (compute_features(models / "bert", layer) for layer in (-1, "middle"))
    final_scores, middle_scores = (
        fit_auto(inputs, features).compute_scores(features[inputs.pool.index])
        for features in (frozen, middle)
    )
    scores, teacher = (final_scores + middle_scores) / 2, inputs.targets.values.cpu()
    disagreement = (scores.argmax(1) != teacher.argmax(1)).double().mean()
    top = (scores + ((1 - disagreement) * teacher + disagreement / 3).log() / 2).topk(2)
    classes, margins = top.indices[:, 0], top.values[:, 0] - top.values[:, 1]
    kept = []
    for class_index in range(3):
        rows = sorted((classes == class_index).nonzero()[:, 0].tolist(), key=lambda i: -margins[i])
        kept += rows[: -(-6 * len(rows) // 10)]
    kept.sort()
    expected_targets = 0.8 * torch.eye(3)[classes[kept]] + 0.2 / 3
    assert_close(torch.stack([labels[row] for row in sorted(labels)]).float(), expected_targets)
    changed, report = classes != inputs.teacher_predictions.class_indices.cpu(), fit.output.report
    assert report["relabeled"] == pytest.approx(float(changed.double().mean()))
    assert changed.any() and report["true_labels"] == 30 and report["kept"] == len(kept)
    expected_scores = final_scores[kept][[*first_scores]] / 4
    assert_close(torch.stack([*first_scores.values()]), expected_scores, atol=0.02, rtol=0)

    fit.learner.save_pretrained(tmp_path / "model")
    adapted = compute_features(tmp_path / "model")
    assert not torch.allclose(adapted, frozen, atol=0.01)
    expected = fit_auto(inputs, adapted).probabilities(adapted)
    assert_close(fit.learner.probabilities(TEXTS), expected, atol=0.01, rtol=0)

    fit.learner.save(tmp_path / "student.safetensors")
    restored = Learner.load(tmp_path / "student.safetensors")
    assert restored.describe()["head"] == "FineTune"
    assert_close(restored.compute_scores(TEXTS), fit.learner.compute_scores(TEXTS))


def test_relabel_scores_are_logits_after_finetuning_on_squared_loss(models, inputs):
    strong = FineTune(Pretrained(models / "bert", LoRA(rank=2)), SOLVER)
    student = fit_student(inputs, strong, method=Relabel("none", Squared())).learner
    assert_close(student.probabilities(TEXTS), student.compute_scores(TEXTS).softmax(1))


@pytest.mark.parametrize("name", ["bert", "gpt2"])
@pytest.mark.parametrize("optimize", [True, False])
def test_middle_text_features_equal_mean_hidden_states(models, name, optimize):
    network = LinearHeadNetwork(Pretrained(models / name), "text", 3, optimize=optimize).eval()
    batch = network.prepare_rows([*TEXTS, "a film"]).get_batch()
    final, middle = network.features.compute_layer_features(batch)
    assert_close(final, network.features(batch))
    assert_close(middle[:-1], compute_features(models / name, "middle"), atol=1e-5, rtol=1e-4)


def test_middle_image_features_equal_pooled_block_output(models):
    network = LinearHeadNetwork(Pretrained(models / "test_resnet", size=32), "image", 3).eval()
    model, pixels = network.features.model, torch.randn(2, 3, 32, 32)
    final, middle = network.features.compute_layer_features(pixels)
    maps = model.forward_intermediates(pixels, indices=[2], intermediates_only=True)[0]
    side = round((middle.shape[1] / maps.shape[1]) ** 0.5)
    assert side > 1 and middle.shape[1] <= 1024
    assert_close(middle, torch.nn.functional.adaptive_avg_pool2d(maps, side).flatten(1))
    assert_close(final, network.features(pixels))


def test_relabel_gives_padded_choices_no_probability(models):
    choices = [
        [f"{text} good", f"{text} bad", "a plot"][: 2 + i % 2] for i, text in enumerate(TEXTS)
    ]
    weak = [
        np.eye(3)[0, : len(row), None] + WEAK[i, : len(row), None] for i, row in enumerate(choices)
    ]
    label = np.zeros(len(Y), int)
    data = W2SData.from_arrays(weak=Choices(weak), strong=Choices(choices), label=label, n=30)
    strong = FineTune(Pretrained(models / "gpt2"), SOLVER)
    result = weak_to_strong(data, strong=strong, method=Relabel(), arms=["weak", "student"])
    assert result.accuracy["student"] > 0.9


def test_relabel_fits_multilabel_rows(models):
    label = np.eye(3, dtype=int)[Y][:, :2] | np.eye(3, dtype=int)[Y][:, 2:]
    data = W2SData.from_arrays(weak=WEAK, strong=TEXTS, label=label, n=30, n_test=20)
    strong = FineTune(Pretrained(models / "bert"), SOLVER)
    result = weak_to_strong(data, strong=strong, method=Relabel(), arms=["weak", "student"])
    assert result.accuracy["student"] > 0.8 and 48 <= result.summary.method["kept"] <= 51


@pytest.mark.parametrize("keep", [0, 1.5, "half"])
def test_invalid_keep_is_refused(keep):
    with pytest.raises(InputError, match="keep"):
        Relabel(keep=keep)


def test_head_without_a_bias_absorbs_it_after_layer_normalization(models):
    network = LinearHeadNetwork(Pretrained(models / "gpt2"), "text", 3).requires_grad_(False)
    network.features.model.ln_f.bias += 0.3  # it is zero only before pretraining
    weight, bias = torch.randn(3, 16).double(), torch.tensor([1.0, -2.0, 0.5])
    batch = network.prepare_rows(TEXTS).get_batch()
    features = network.features(batch)
    network.load_state_dict(network.build_head_state(weight, bias, features[:60]), strict=False)
    assert_close(network(batch), features @ weight.float().T + bias, atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", [Relabel("none"), KernelAuto("none")])
def test_choice_student_beats_chance(models, method):
    correct, rows = Y % 2, np.arange(len(Y))
    choices = np.array([[f"{text} bad", f"{text} bad"] for text in TEXTS], dtype=object)
    choices[rows, correct] = [f"{text} good" for text in TEXTS]
    weak = np.eye(2)[correct, :, None] + 0.6 * WEAK[::-1, :2, None]
    data = W2SData.from_arrays(weak=Choices(weak), strong=Choices(choices), label=correct, n=30)
    model = Pretrained(models / "bert", LoRA(rank=2))
    strong = FineTune(model, SOLVER) if isinstance(method, Relabel) else NTKHead(model, Ridge())
    result = weak_to_strong(data, strong=strong, method=method, arms=["weak", "student"])
    assert result.accuracy["student"] > 0.9


def test_relabel_without_clean_labels_does_not_read_them(models, inputs):
    strong = FineTune(Pretrained(models / "bert", LoRA(rank=2)), SOLVER)
    fits = [
        fit_student(replace(inputs, clean_labels=labels), strong, method=Relabel("none"))
        for labels in (inputs.clean_labels, inputs.clean_labels.roll(1))
    ]
    assert torch.equal(*(fit.learner.compute_scores(TEXTS) for fit in fits))
    assert fits[0].output.report["true_labels"] == 0


def test_finetuned_teacher_is_fitted_once(models):
    fitted_learners = []

    class RecordFits(Callback):
        def on_fit_start(self, _, learner):
            fitted_learners.append(learner)

    data = W2SData.from_arrays(weak=TEXTS, strong=TEXTS, label=Y, n=40, m=40)
    learner = FineTune(Pretrained(models / "gpt2"), SOLVER)
    settings = {"arms": ["weak", "student"], "callbacks": [RecordFits()]}
    summary = weak_to_strong(data, learner, learner, method=Relabel(), **settings).summary
    assert len(fitted_learners) == 2 and summary.method["true_labels"] == 0
    assert any("use_clean=select would refit" in note for note in summary.notes)
    with pytest.raises(InputError, match="use_clean=train would refit"):
        weak_to_strong(data, learner, learner, method=Relabel("train"), **settings)


def test_relabel_refits_a_probe_teacher_once_for_each_fold(models, inputs):
    strong = FineTune(Pretrained(models / "bert"), SOLVER)
    with patch.object(refits, "refit_probe", wraps=refits.refit_probe) as refit_probe:
        fit_student(inputs, strong, method=Relabel())
    assert [len(call.args[3]) for call in refit_probe.call_args_list] == [5]


def test_relabel_trains_on_rows_without_a_vote(models):
    votes = np.where(WEAK > 1.1, np.arange(3.0), np.nan)
    data = W2SData.from_arrays(weak_votes=votes, strong=TEXTS, label=Y, n=30, m=60)
    inputs = generate_pseudolabels(data, None)
    strong = FineTune(Pretrained(models / "bert"), SOLVER)
    fit = fit_student(inputs, strong, method=Relabel(keep=1))
    assert len(inputs.pool) <= 40 and fit.learner.report["updates"] == 3


def test_kernel_auto_equals_auto_on_explicit_gradients(models, inputs):
    strong = NTKHead(Pretrained(models / "bert", LoRA(rank=2)), Ridge())
    fit = fit_student(inputs, strong, method=KernelAuto())
    gradients = compute_reference_gradients(fit.learner, TEXTS).float()
    students = {"select": fit.learner, "none": fit.output.extra_students["student_none"]}
    for use_clean, student in students.items():
        expected = fit_auto(inputs, gradients, use_clean, keep_scales=True).probabilities(gradients)
        assert_close(student.probabilities(TEXTS), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("method", [Relabel(), KernelAuto()])
@pytest.mark.parametrize("strong", [None, LinearProbe(Ridge())])
def test_other_learners_are_refused(data, method, strong):
    with pytest.raises(InputError, match="Set strong="):
        weak_to_strong(data, strong=strong, method=method)


@pytest.mark.parametrize(
    "overrides",
    [
        "method=relabel strong=finetune_lora strong.solver.epochs=1",
        "method=kernel_auto",
        "weak=ntk_lora data.weak.name={model} strong=ntk_lora",
    ],
)
def test_saved_student_predicts_from_the_command_line(run_cli, models, overrides):
    pd.DataFrame({"text": TEXTS, "label": Y}).to_csv("texts.csv")
    overrides += " data=text data.path=texts.csv data.n=30 data.strong.name={model}"
    overrides += " arms=[weak,student] save_probs=true hydra.run.dir=run"
    run_cli("w2s", *overrides.format(model=models / "gpt2").split())
    run_cli("w2s-predict", "model=run", "input=texts.csv", "save_probs=true")
    expected = np.stack(pd.read_parquet("run/predictions.parquet")["student_probs"])
    predicted = np.stack(pd.read_parquet("labelled.parquet")["student_probs"])
    np.testing.assert_allclose(predicted, expected, atol=1e-4)
    assert json.loads(Path("run/result.json").read_text())["accuracy"]["student"] > 0.6
