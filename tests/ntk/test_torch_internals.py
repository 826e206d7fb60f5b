"""Each private torch API has a fallback that gives the same result."""

import importlib.util
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.ntk import zoo
from tests.ntk.zoo import compute_reference_kernel, compute_relative_error
from w2s_torch import InputError, NTKHead
from w2s_torch.ntk.prefix import PrefixCachedNetwork
from w2s_torch.solvers import Ridge
from w2s_torch.utils import torch_internals


def hide_attributes(monkeypatch, prefix):
    """Make `torch_internals` look up the attributes that start with `prefix` under another name."""

    def get_renamed_attribute(owner, name, *default):
        return getattr(owner, f"{name}_renamed" if name.startswith(prefix) else name, *default)

    monkeypatch.setattr(torch_internals, "getattr", get_renamed_attribute, raising=False)


def fit_head():
    module, x = zoo.build_case("unfused attention")
    module.a.requires_grad_(False)
    head = NTKHead(module, Ridge(1.0)).fit(x, torch.arange(7) % 2)
    assert compute_relative_error(head.kernel(x), compute_reference_kernel(module, x)) < 1e-12
    return head, head(x)


@pytest.mark.parametrize("prefix", ["_saved_", "_saved_result1", "_input_metadata", "variable"])
def test_renamed_autograd_attribute_selects_the_slow_route(monkeypatch, prefix):
    head, expected = fit_head()
    assert head.report["slow_parameters"] == []
    hide_attributes(monkeypatch, prefix)
    head, scores = fit_head()
    assert "b.weight" in head.report["slow_parameters"]
    assert compute_relative_error(scores, expected) < 1e-9


@pytest.mark.parametrize("api", ["pytree", "dispatch mode"])
def test_frozen_layers_are_recomputed_without_private_apis(monkeypatch, api):
    head, expected = fit_head()
    assert isinstance(head._cache["network"], PrefixCachedNetwork)
    if api == "pytree":
        hide_attributes(monkeypatch, "_pytree")
    else:
        monkeypatch.setattr(torch_internals.TorchDispatchMode, "__enter__", lambda mode: mode)
        monkeypatch.setattr(torch_internals.TorchDispatchMode, "__exit__", lambda *_: None)
    head, scores = fit_head()
    assert not isinstance(head._cache["network"], PrefixCachedNetwork)
    assert compute_relative_error(scores, expected) < 1e-9


def test_missing_dispatch_module_gives_an_inert_mode(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils._python_dispatch", None)
    spec = importlib.util.spec_from_file_location("internals", torch_internals.__file__)
    spec.loader.exec_module(internals := importlib.util.module_from_spec(spec))
    with internals.TorchDispatchMode():
        assert torch.ones(2).sum() == 2


def test_missing_softmax_kernel_uses_the_builtin_rule(monkeypatch):
    module, x = zoo.build_case("unfused attention")
    head = NTKHead(module, Ridge(1.0)).fit(x, torch.arange(7) % 2)
    expected = head(x)
    hide_attributes(monkeypatch, "_softmax_backward_data")
    assert compute_relative_error(head(x), expected) < 1e-12


def test_missing_forward_mode_flag_refuses_any_use_without_gradients(monkeypatch):
    hide_attributes(monkeypatch, "_is_fwd_grad_enabled")
    fit_head()
    module = zoo.make_two_layer_factory(lambda m, x: m.b(torch.no_grad()(m.a)(x)))()
    with pytest.raises(InputError, match=r"a\.bias requires grad, but would get none"):
        NTKHead(module, Ridge()).kernel(torch.ones(2, 6))


def test_compiled_forward_is_refused_if_it_cannot_be_unwrapped():
    module, x = zoo.build_case("tied weights")
    module.forward = torch.compile(module.forward, backend="eager")
    del module.forward._torchdynamo_orig_callable
    with pytest.raises(InputError, match="closure over the original module"):
        NTKHead(module, Ridge()).kernel(x)


def test_compiled_code_that_is_not_run_eagerly_gives_the_exact_kernel(monkeypatch):
    monkeypatch.setattr(torch_internals, "sys", SimpleNamespace(modules={}))
    module, x = zoo.build_case("tied weights", rows=3)
    compiled = torch.compile(module, backend="eager")
    assert (
        compute_relative_error(
            NTKHead(compiled, Ridge()).kernel(x), compute_reference_kernel(module, x)
        )
        < 1e-12
    )


def test_bfloat16_query_and_abort_have_fallbacks(monkeypatch):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    monkeypatch.delattr(torch.distributed.distributed_c10d, "_abort_process_group")
    assert torch_internals.supports_cpu_bfloat16() is False
    assert torch_internals.abort_process_group() is None


def test_other_modules_use_no_private_torch_api():
    private_api = re.compile(r"torch(\.\w+)*(\.| import )_(?!_)|(node|parent|module)\._(?!_)")
    internals_path = Path(torch_internals.__file__)
    paths = set(internals_path.parents[1].rglob("*.py")) - {internals_path}
    assert [path.name for path in paths if private_api.search(path.read_text())] == []
