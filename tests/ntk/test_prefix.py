import pytest
import torch
import torchvision
from torch import nn

from tests.ntk import zoo
from tests.ntk.zoo import compute_reference_kernel, compute_relative_error
from w2s_torch import FineTune, NTKHead
from w2s_torch.data.rows import Rows
from w2s_torch.ntk.kernel import TangentKernel
from w2s_torch.ntk.network import Network, copy_module
from w2s_torch.ntk.prefix import cache_frozen_prefix
from w2s_torch.solvers import GradientDescent, Ridge


def freeze_all_except(module, *names):
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name.startswith(names))
    return module.eval()


def get_cached_keys(module, x):
    """Return the cache's keys, after checking that cached rows give the reference kernel."""
    cached_network = cache_frozen_prefix(Network(copy_module(module), Rows(x)), Rows(x))
    rows = cached_network.prepare_rows(Rows(x))
    assert (
        compute_relative_error(
            TangentKernel(cached_network)(rows), compute_reference_kernel(module, x)
        )
        < 1e-5
    )
    return {name for name, part in rows.source.items() if part.numel()}


@pytest.mark.parametrize(
    ("trained", "cached"),
    [
        (("layer4.1", "fc"), {"layer4.0#0"}),
        (("layer4.1.bn2",), {"layer4.0#0", "layer4.1.conv2#0"}),
    ],
)
def test_resnet_caches_only_the_inputs_of_trainable_layers(trained, cached):
    torch.manual_seed(0)
    module = freeze_all_except(torchvision.models.resnet18(num_classes=1), *trained)
    assert get_cached_keys(module, torch.randn(3, 3, 32, 32)) == cached


def test_a_vision_transformer_caches_the_input_of_its_last_block():
    timm = pytest.importorskip("timm")
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 3, "num_heads": 2}
    module = freeze_all_except(
        timm.models.VisionTransformer(**sizes, num_classes=2), "blocks.2", "head"
    )
    assert get_cached_keys(module, torch.randn(5, 3, 8, 8)) == {"blocks.1#0"}


def test_bert_keeps_its_mask_although_the_first_rows_have_no_padding():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "vocab_size": 20}
    module = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    mask = (torch.arange(5) < torch.tensor([5, 5, 5, 5, 2, 3])[:, None]).long()
    x = {"input_ids": torch.randint(20, (6, 5)), "attention_mask": mask}
    names = get_cached_keys(freeze_all_except(module, "bert.encoder.layer.2", "classifier"), x)
    assert {"bert.encoder.layer.1#0", "#inputattention_mask"} <= names
    assert "bert.encoder.layer.0#0" not in names


def test_an_input_that_only_a_comparison_reads_is_kept():
    def forward(m, x):
        return m.b(m.a(x)).tanh() * (x[:, :1] < 3)

    module, x = (
        freeze_all_except(zoo.make_two_layer_factory(forward)(), "b"),
        torch.randn(6, 6).clamp(max=2),
    )
    x[5, 0] = 4
    assert get_cached_keys(module, x) == {"a#0", "#input"}


@pytest.mark.parametrize("memory_fraction", [None, 0], ids=["cached", "too large to cache"])
@pytest.mark.parametrize(
    "build_head",
    [
        lambda module: NTKHead(module, GradientDescent(epochs=4, lr=0.1), offset=True),
        lambda module: NTKHead(module, Ridge(), budget_gb=1e-4),
        lambda module: FineTune(module, GradientDescent(epochs=4, lr=0.1)),
    ],
    ids=["primal", "dual in tiles", "finetune"],
)
def test_frozen_prefix_runs_once_and_preserves_scores(monkeypatch, build_head, memory_fraction):
    torch.manual_seed(0)
    prefix = nn.Sequential(nn.Linear(6, 8), nn.Tanh()).requires_grad_(False)
    trainable_layers = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    x, y, batch_sizes = torch.randn(400, 6), torch.arange(400) % 2, []
    expected = build_head(trainable_layers).fit(prefix(x), y)(prefix(x[:9]))
    prefix[0].register_forward_hook(lambda _, inputs, __: batch_sizes.append(len(inputs[0])))
    if memory_fraction is not None:
        monkeypatch.setattr("w2s_torch.ntk.prefix._MAX_MEMORY_FRACTION", memory_fraction)
    head = build_head(nn.Sequential(prefix, trainable_layers)).fit(x, y)
    assert compute_relative_error(head(x[:9]), expected) < 1e-4
    assert (sum(batch_sizes) < 500) == (memory_fraction is None)
