import pytest
import torch
from torch import nn

from tests.ntk import zoo
from tests.ntk.zoo import compute_reference_kernel, compute_relative_error
from w2s_torch.data.rows import Rows
from w2s_torch.ntk import products, rules
from w2s_torch.ntk.jacobian import GradientBackend, Jacobian
from w2s_torch.ntk.kernel import KERNEL_KINDS, TangentKernel
from w2s_torch.ntk.network import Network, copy_module
from w2s_torch.utils import devices
from w2s_torch.utils.errors import InputError


@pytest.fixture(autouse=True)
def full_precision_matmul():
    with devices.use_full_precision():
        yield


def build_kernel(module, x, kind="traced", budget=None):
    network = Network(copy_module(module).to(devices.get_default_device()), Rows(x))
    return TangentKernel(network, kind, budget)


@pytest.mark.parametrize("name", zoo.ALL_MODULES)
def test_kernel_matches_per_example_backward_passes(name):
    module, x = zoo.build_case(name)
    # CUDA's fused weight norm takes its square root in float32.
    is_rounded = name == "weight normalization" and devices.get_default_device().type == "cuda"
    tolerance = 1e-6 if is_rounded else 1e-12
    for kind in KERNEL_KINDS:
        kernel, expected = (
            build_kernel(module, x, kind),
            compute_reference_kernel(module, x, kind=kind),
        )
        assert compute_relative_error(kernel(Rows(x)), expected) < tolerance
        assert compute_relative_error(kernel(Rows(x[:3]), Rows(x)), expected[:3]) < tolerance
        if name in zoo.RULE_MODULES:
            assert (kernel.backend, kernel.slow_parameters) == (GradientBackend.LAYERS, set())


@pytest.mark.parametrize("name", zoo.ALL_MODULES)
def test_float32_kernel_matches_reference(name):
    module, x = zoo.build_case(name, dtype=torch.float32)
    kernel = build_kernel(module, x)
    assert compute_relative_error(kernel(Rows(x)), compute_reference_kernel(module, x)) < 1e-5
    assert name in zoo.FALLBACK_MODULES or kernel.backend == GradientBackend.LAYERS


@pytest.mark.parametrize("pairs_cost", [0, float("inf")], ids=["token pairs", "materialized"])
@pytest.mark.parametrize("kind", ["traced", "full"])
@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": (3, 2), "padding": (0, 3), "dilation": (1, 2)},
        {"kernel_size": 3, "padding": 1, "stride": 2},
    ],
    ids=str,
)
def test_each_product_algorithm_matches_reference_with_small_tiles(
    monkeypatch, settings, kind, pairs_cost
):
    monkeypatch.setattr(products, "_estimate_token_pair_cost", lambda *_: pairs_cost)
    monkeypatch.setattr(products, "_TILE_SIZE", 50)
    monkeypatch.setattr(products, "_GRADIENT_TILE_BYTES", 1)
    torch.manual_seed(0)
    module = zoo.build_pooled(
        nn.Conv2d(48, 40, **settings), nn.Tanh(), nn.Conv2d(40, 2, 1)
    ).double()
    x, larger = torch.randn(9, 48, 4, 3).double(), torch.randn(2, 48, 5, 4).double()
    kernel = build_kernel(module, x, kind)
    assert (
        compute_relative_error(kernel(Rows(x)), compute_reference_kernel(module, x, kind=kind))
        < 1e-12
    )
    assert (
        compute_relative_error(
            kernel(Rows(x), Rows(larger)), compute_reference_kernel(module, x, larger, kind)
        )
        < 1e-12
    )
    assert kernel.backend == GradientBackend.LAYERS


@pytest.mark.parametrize("budget", [1, None], ids=["one block per chunk", "one block"])
@pytest.mark.parametrize("chunk", [1, 3, 10])
@pytest.mark.parametrize("name", ["a class token", "wide convolutions", "an unknown operation"])
def test_chunks_give_the_same_symmetric_kernel(monkeypatch, name, chunk, budget):
    monkeypatch.setattr(Jacobian, "get_chunk_size", lambda *_: chunk)
    module, x = zoo.build_case(name, rows=10 if chunk > 1 else 4)
    kernel = build_kernel(module, x, budget=budget)
    actual = kernel(Rows(x))
    assert torch.equal(actual, actual.T)
    assert compute_relative_error(actual, compute_reference_kernel(module, x)) < 1e-12
    assert kernel.backend == GradientBackend.LAYERS


@pytest.mark.parametrize("kind", ["traced", "full"])
@pytest.mark.parametrize("name", ["wide layers", "wide convolutions"])
def test_panels_and_split_products_match_reference(monkeypatch, name, kind):
    settings = {"PANEL_ROWS": 2, "PANEL_MULTIPLICATIONS": 0, "SPLIT_LENGTH": 2}
    for suffix, value in settings.items():
        monkeypatch.setattr(products, f"_MIN_{suffix}", value)
    module, x = zoo.build_case(name, rows=11)
    kernel = build_kernel(module, x, kind)
    expected = compute_reference_kernel(module, x, kind=kind)
    assert compute_relative_error(kernel(Rows(x)), expected) < 1e-12
    assert kernel.backend == GradientBackend.LAYERS


def test_block_size_does_not_exceed_budget():
    module, x = zoo.build_case("wide convolutions", rows=60)
    network = Network(copy_module(module), Rows(x))
    jacobian = Jacobian(network, torch.eye(2).double(), Rows(x), GradientBackend.LAYERS)
    sizes = [
        sum(g.nbytes for g in block.values()) for _, block in jacobian.iter_blocks(Rows(x), 0, 2e5)
    ]
    assert len(sizes) > 2
    assert max(sizes) <= 2e5


def test_only_unsupported_parameters_use_the_slow_backend():
    module, x = zoo.build_case("an unknown operation")
    kernel = build_kernel(module, x)
    kernel(Rows(x))
    assert kernel.slow_parameters == {"1.weight"}


@pytest.mark.parametrize("cross", [False, True])
def test_self_check_falls_back_after_a_wrong_rule(monkeypatch, cross):
    def make_wrong_rule(node, operand):
        return rules._make_matmul_rule(lambda: 1.1 * node._saved_mat1) if operand == 2 else None

    monkeypatch.setitem(rules._RULE_FACTORIES, "AddmmBackward0", make_wrong_rule)
    module, x = zoo.build_case("tied weights")
    kernel = build_kernel(module, x)
    assert (
        compute_relative_error(
            kernel(Rows(x), Rows(x) if cross else None), compute_reference_kernel(module, x)
        )
        < 1e-12
    )
    assert kernel.backend == GradientBackend.VMAP


@pytest.mark.parametrize("family", ["Bert", "GPT2"])
def test_hugging_face_models_with_padding(family):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 99}
    config = getattr(transformers, f"{family}Config")(**sizes, intermediate_size=32, pad_token_id=0)
    module = getattr(transformers, f"{family}ForSequenceClassification")(config).double().eval()
    mask = (torch.arange(6) < torch.tensor([6, 6, 6, 2, 4, 1, 5])[:, None]).long()
    x = {"input_ids": torch.randint(1, 99, (7, 6)) * mask, "attention_mask": mask}
    kernel = build_kernel(module, x)
    assert compute_relative_error(kernel(Rows(x)), compute_reference_kernel(module, x)) < 1e-12
    assert (kernel.backend, kernel.slow_parameters) == (GradientBackend.LAYERS, set())


def test_vision_transformer_with_large_matmuls_matches_reference():
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    sizes = {"img_size": 32, "patch_size": 4, "embed_dim": 96, "depth": 2, "num_heads": 2}
    module = timm.models.VisionTransformer(**sizes, num_classes=1, init_values=0.5).eval()
    x = torch.randn(8, 3, 32, 32)
    kernel = build_kernel(module, x)
    assert compute_relative_error(kernel(Rows(x)), compute_reference_kernel(module, x)) < 1e-5
    assert (kernel.backend, kernel.slow_parameters) == (GradientBackend.LAYERS, set())


def test_a_module_that_mixes_rows_is_refused():
    module = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4, track_running_stats=False))
    with pytest.raises(InputError, match="depends on the other rows"):
        build_kernel(module, torch.randn(7, 6))


def test_oversized_kernel_is_rejected_before_any_forward_pass():
    calls = []
    module = nn.Linear(1, 10)
    kernel = build_kernel(module, torch.ones(3, 1), "full")
    kernel.network.module.register_forward_hook(lambda *_: calls.append(1))
    with pytest.raises(InputError, match=r"400,000\.0 GB.*GradientDescent"):
        kernel(Rows(torch.ones(10**6, 1)))
    assert not calls
