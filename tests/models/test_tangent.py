"""The tangent kernel of LoRA adapters, against one backward pass of stock layers for each row."""

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from torch.testing import assert_close

from tests.conftest import WORDS
from tests.models.conftest import IMAGE_MODELS
from w2s_torch import InputError, Learner, NTKHead
from w2s_torch.data.inputs import Texts
from w2s_torch.data.rows import RawRows
from w2s_torch.learners import LoRA, Pretrained
from w2s_torch.models.network import PretrainedNetwork
from w2s_torch.models.tangent import AdapterJacobian
from w2s_torch.solvers import GradientDescent, Logistic, Ridge

RANDOM = np.random.default_rng(0)
Y = np.arange(30) % 3
TEXTS = [" ".join([*RANDOM.choice(WORDS[3:], RANDOM.integers(1, 4)), WORDS[y]]) for y in Y]
pytestmark = pytest.mark.filterwarnings(r"ignore:::lightning\.")


def compute_reference_gradients(head, x):
    state = head.to_module().get_trained_state()
    network = PretrainedNetwork.restore(head.report["base_model"], state, optimize=False)
    rows, parameters = network.prepare_rows(x), list(network.get_trainable_parameters().values())
    gradients = [
        torch.autograd.grad(network(rows.get_batch([row])).sum(), parameters)
        for row in range(len(rows))
    ]
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in gradients]).double()


def assert_close_in_norm(actual, expected):
    assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("bert", {}),
        ("bert", {"pooling": "cls", "gradient_checkpointing": True}),
        ("gpt2", {}),
        ("albert", {}),  # its layers share their weights
        ("t5", {}),  # it does not pack rows
        ("vit", {}),
        ("resnet", {}),
    ],
)
def test_kernel_equals_per_row_backward_passes(save_model, samples, model_type, settings):
    texts = [*samples.text, "w1 w2 w3", "w1 w2 w4", "w1 w5 w3"]  # equal lengths, shared prefixes
    x = samples.image if model_type in IMAGE_MODELS else texts
    model = Pretrained(save_model(model_type), LoRA(rank=2, alpha=3), **settings)
    head = NTKHead(model, Ridge(1.0)).fit(x, np.arange(len(x)) % 2)
    gradients = compute_reference_gradients(head, x)
    assert_close_in_norm(head.kernel(x), gradients @ gradients.T)
    assert head._get_jacobian()._can_batch

    variances = gradients.var(0)
    head_size = sum(parameter.numel() for parameter in head.to_module().head.parameters())
    assert_close(variances[:-head_size].sum(), variances[-head_size:].sum(), rtol=1e-3, atol=0)


def test_model_that_mixes_up_rows_runs_one_at_a_time(models):
    network = PretrainedNetwork(Pretrained(models / "bert", LoRA(2), pooling="mean"), "text", 1)
    jacobian, rows = AdapterJacobian(network), RawRows(Texts(TEXTS[:8]))
    jacobian.initialize_head(rows)
    expected, forward = jacobian.compute_gradients(rows), network.features.forward

    def forward_rolled(batch):
        return forward(batch._replace(tokens=batch.tokens.roll(batch.lengths[0], 1))).roll(-1, 0)

    network.features.forward, jacobian._can_batch = forward_rolled, None
    assert_close_in_norm(jacobian.compute_gradients(rows), expected)
    assert not jacobian._can_batch


@pytest.mark.parametrize("budget_gb", [None, 5e-5])
def test_scores_equal_kernel_ridge_and_survive_saving(models, tmp_path, budget_gb):
    model = Pretrained(models / "gpt2", LoRA(rank=2))
    head = NTKHead(model, Ridge(3.0), bias=False, budget_gb=budget_gb).fit(TEXTS[:20], Y[:20])
    gradients = compute_reference_gradients(head, TEXTS)
    kernel = gradients @ gradients[:20].T
    assert_close_in_norm(head.kernel(TEXTS[20:], TEXTS[:20]), kernel[20:])
    ridge = KernelRidge(alpha=3.0, kernel="precomputed").fit(kernel[:20], 2 * np.eye(3)[Y[:20]] - 1)
    assert_close_in_norm(head.compute_scores(TEXTS), torch.tensor(ridge.predict(kernel)))

    head.save(tmp_path / "head.safetensors")
    restored = Learner.load(tmp_path / "head.safetensors")
    assert isinstance(restored, NTKHead)
    assert_close(restored.compute_scores(TEXTS), head.compute_scores(TEXTS))
    assert not any(20 in tensor.shape for tensor in restored.fitted.values())


@pytest.mark.parametrize("solver", [Logistic(1.0), GradientDescent(epochs=40)])
def test_iterative_solvers_fit_the_labels(models, solver):
    head = NTKHead(Pretrained(models / "gpt2", LoRA(rank=2)), solver).fit(TEXTS, Y)
    assert (head.predict(TEXTS).numpy() == Y).mean() > 0.9


@pytest.mark.parametrize(
    ("model_settings", "settings", "expected"),
    [
        ({"lora": None}, {}, "lora=None"),
        ({"dropout": True}, {}, "dropout=True"),
        ({}, {"kernel": "full"}, "kernel='full'"),
        ({}, {"save_rows": True}, "save_rows=True"),
        ({}, {"offset": True}, "offset=True"),
    ],
)
def test_unsupported_settings_are_refused(model_settings, settings, expected):
    model = Pretrained("distilbert/distilgpt2", **{"lora": LoRA()} | model_settings)
    with pytest.raises(InputError, match=expected):
        NTKHead(model, Ridge(), **settings)
