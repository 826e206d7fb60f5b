"""Compiled, checkpointed, reparametrized and once-differentiable modules."""

import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from tests.ntk.zoo import FunctionModule, compute_reference_kernel, compute_relative_error
from w2s_torch import FineTune, InputError, Learner, NTKHead
from w2s_torch.ntk.kernel import TangentKernel
from w2s_torch.solvers import GradientDescent, Ridge

X = torch.randn(12, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
Y = torch.arange(12) % 2
DESCENT = GradientDescent(lr=0.1, epochs=2, batch_size=None)
HEADS = {
    "dual": lambda module: NTKHead(module, Ridge(1.0)),
    "primal": lambda module: NTKHead(module, DESCENT),
    "finetune": lambda module: FineTune(module, DESCENT),
}


class OnceDifferentiableScale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, gradient):
        x, scale = context.saved_tensors
        return gradient * scale, (gradient * x).sum(0)


def build_module(apply_hidden=lambda m, x: m.hidden(x) * m.scale, is_frozen=True):
    torch.manual_seed(0)
    return FunctionModule(
        lambda m, x: m.last(apply_hidden(m, m.first(x)).tanh()),
        first=nn.Linear(6, 6).requires_grad_(not is_frozen),
        hidden=nn.Linear(6, 8),
        scale=torch.rand(8) + 0.5,
        last=nn.Linear(8, 2),
    ).double()


def compile_forward(module):
    module.forward = torch.compile(module.forward, backend="aot_eager")
    return module


def compile_in_place(module):
    module.compile(backend="aot_eager")
    return module


EQUIVALENT_MODULES = {
    "compiled forward": lambda: compile_forward(build_module()),
    "compiled in place": lambda: compile_in_place(build_module()),
    "compiled module": lambda: torch.compile(build_module(), backend="aot_eager"),
    "non-reentrant checkpoint": lambda: build_module(
        lambda m, x: checkpoint(m.hidden, x, use_reentrant=False) * m.scale
    ),
    "once differentiable": lambda: build_module(
        lambda m, x: OnceDifferentiableScale.apply(m.hidden(x), m.scale)
    ),
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("name", EQUIVALENT_MODULES)
def test_equivalent_module_gives_the_plain_modules_fit(name, head):
    found = HEADS[head](EQUIVALENT_MODULES[name]()).fit(X, Y)
    expected = HEADS[head](build_module()).fit(X, Y)
    assert compute_relative_error(found(X), expected(X)) < 1e-9
    if head == "finetune":
        assert found.report == pytest.approx(expected.report)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("is_frozen", [True, False])
def test_reentrant_checkpoint_is_refused(head, is_frozen):
    module = build_module(lambda m, x: checkpoint(m.hidden, x, use_reentrant=True), is_frozen)
    with pytest.raises(InputError, match="use_reentrant=False"):
        HEADS[head](module).fit(X, Y)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("source", ["forward", "compiled builtin", "hook", "list"])
def test_parameter_outside_the_copy_is_refused(head, source):
    module = build_module()
    if source == "forward":
        bound_forward = module.hidden.forward
        module.hidden.forward = lambda x: bound_forward(x)
    elif source == "compiled builtin":
        compile_forward(module.hidden)
    elif source == "hook":
        module.hidden.register_forward_hook(lambda _, __, output: output * module.scale)
    else:
        module = build_module(lambda m, x: m.unregistered[0](x))
        module.unregistered = [nn.Linear(6, 8).double()]
    with pytest.raises(InputError, match=r"closure over the original.*not registered"):
        HEADS[head](module).fit(X, Y)


def test_layer_under_no_grad_is_treated_as_frozen():
    module = build_module(lambda m, x: torch.no_grad()(m.hidden)(x) * m.scale)
    assert (
        compute_relative_error(
            NTKHead(module, Ridge()).kernel(X), compute_reference_kernel(module, X)
        )
        < 1e-12
    )


def test_uncopyable_module_is_refused():
    module = build_module()
    module.lock = threading.Lock()
    with pytest.raises(InputError, match=r"deepcopy.*lock"):
        NTKHead(module, Ridge())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "reparametrize",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
    ids=["weight_norm", "spectral_norm", "prune"],
)
def test_hook_based_reparametrization_is_exact_and_reloads(reparametrize, tmp_path):
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 2)]
    module, x = nn.Sequential(*layers).double(), torch.randn(12, 2, 3, 3).double()
    reparametrize(module[0])
    reparametrize(module[3])
    module(x)  # a pass in training mode runs spectral_norm's power iteration
    module.eval()
    assert (
        compute_relative_error(
            NTKHead(module, Ridge()).kernel(x), compute_reference_kernel(module, x)
        )
        < 1e-6
    )
    for build_head in HEADS.values():
        head = build_head(module).fit(x, Y)
        head.save(tmp_path / "head")
        assert compute_relative_error(Learner.load(tmp_path / "head", module)(x), head(x)) < 1e-9

    solver = GradientDescent(lr=0.1, momentum=0, epochs=1, batch_size=None, schedule="constant")
    trained = FineTune(module, solver).fit(x, Y).to_module()
    nn.functional.cross_entropy(module(x), Y).backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    assert compute_relative_error(trained(x).detach(), module(x).detach()) < 1e-6


def test_failed_diagnostics_keep_the_finetuned_weights(monkeypatch):
    expected = FineTune(build_module(), DESCENT).fit(X, Y)

    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(TangentKernel, "__call__", raise_out_of_memory)
    found = FineTune(build_module(), DESCENT).fit(X, Y)
    assert compute_relative_error(found(X), expected(X)) == 0
    assert found.report["kernel_drift"] is None
    assert found.report["diagnostics_error"] == "out of memory"
