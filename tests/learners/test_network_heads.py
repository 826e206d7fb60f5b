import copy

import pytest
import torch
from lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.ntk import zoo
from tests.ntk.zoo import compute_jacobian, compute_reference_kernel, compute_relative_error
from w2s_torch import FineTune, InputError, Learner, LinearProbe, NTKHead
from w2s_torch.data.rows import Rows
from w2s_torch.learners import CNN, MLP
from w2s_torch.ntk.network import JVPRoute
from w2s_torch.solvers import Averaging, GradientDescent, Logistic, MinNorm, Ridge, Squared
from w2s_torch.utils.lightning_setup import silence_lightning

DESCENT = GradientDescent(lr=0.05, epochs=3, batch_size=8, centre=False)
SOLVERS = [MinNorm(), Averaging(), Ridge(0.5), Ridge(), Logistic(C=2.0), Logistic(), DESCENT]


def make_problem(class_count=3, row_count=24, width=6, dtype=torch.float64):
    torch.manual_seed(0)
    x = torch.randn(row_count + 9, width, dtype=dtype)
    y = (x[:row_count, :class_count] + 0.3 * torch.randn(row_count, class_count)).argmax(1)
    return x[:row_count], y, x[row_count:]


def build_mlp(outputs, width=16):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, outputs)).double()


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: repr(solver)[:16])
@pytest.mark.parametrize(
    ("classes", "outputs", "bias"), [(2, 1, True), (3, 3, False), (3, 1, True)]
)
def test_linear_module_matches_linear_probe(solver, classes, outputs, bias):
    x, y, x_test = make_problem(classes)
    head = NTKHead(nn.Linear(6, outputs, bias).double(), solver).fit(x, y)
    assert compute_relative_error(head(x_test), LinearProbe(solver, bias).fit(x, y)(x_test)) < 1e-3


@pytest.mark.parametrize("kernel", ["traced", "summed", "full"])
def test_singular_kernel_of_offset_float32_features_matches_probe(kernel):
    x, y, x_test = make_problem(dtype=torch.float32)
    x, y = torch.cat([x, x[:5]]) + 1000, torch.cat([y, (y[:5] + 1) % 3])
    head = NTKHead(nn.Linear(6, 3), Ridge(1e-3), kernel).fit(x, y)
    assert (
        compute_relative_error(
            head(x_test + 1000), LinearProbe(Ridge(1e-3)).fit(x.double(), y)(x_test + 1000)
        )
        < 1e-3
    )


@pytest.mark.parametrize("solver", [Ridge(), MinNorm(), Ridge(1e-6)], ids=str)
def test_images_with_large_offset_match_probe(solver):
    for rows in (8, 12, 24, 60):  # centering leaves rounding error in the null space of each kernel
        x, y, x_test = make_problem(row_count=rows, dtype=torch.float32)
        x, x_test = (1000 + part.view(-1, 1, 2, 3) for part in (x, x_test))
        head = NTKHead(nn.Sequential(nn.Flatten(), nn.Linear(6, 1)), solver).fit(x, y)
        assert compute_relative_error(head(x_test), LinearProbe(solver).fit(x, y)(x_test)) < 1e-3


@pytest.mark.parametrize("solver", [Averaging(), Ridge(2.0), Logistic(C=0.5), DESCENT], ids=str)
@pytest.mark.parametrize("kernel", ["traced", "summed", "full"])
def test_primal_and_dual_agree(solver, kernel):
    x, y, x_test = make_problem(row_count=12)
    primal, dual = (
        NTKHead(build_mlp(2 if kernel == "traced" else 3), solver, kernel, form).fit(x, y)
        for form in ("primal", "dual")
    )
    assert (primal.report["form"], dual.report["kernel"]) == ("primal", kernel)
    assert compute_relative_error(primal(x_test), dual(x_test)) < 1e-3


@pytest.mark.parametrize("offset", [False, True])
def test_each_kernel_kind_matches_its_dense_solution(offset):
    x, y, x_test = make_problem()
    module, scores = build_mlp(3), {}
    with torch.no_grad():
        module[2].bias.normal_()  # an initial output of unit scale
        initial_outputs, initial_test_outputs = module(x) * offset, module(x_test) * offset
    target = 2 * torch.eye(3)[y] - 1 - initial_outputs
    for kind in ("traced", "summed", "full"):
        size = 72 if kind == "full" else 24
        gram, cross = (
            compute_reference_kernel(module, rows, x, kind).reshape(-1, size)
            for rows in (x, x_test)
        )
        expected = (cross @ torch.linalg.solve(gram, target.reshape(size, -1))).view(-1, 3)
        head = NTKHead(module, MinNorm(), kind, bias=False, offset=offset).fit(x, y)
        scores[kind] = head(x_test)
        assert compute_relative_error(scores[kind], expected + initial_test_outputs) < 1e-7
        assert compute_relative_error(head(x), target + initial_outputs) < 1e-7
    assert (
        compute_relative_error(scores["traced"], scores["full"])
        > 0.05
        < compute_relative_error(scores["summed"], scores["full"])
    )


def test_descent_on_the_full_kernel_trains_the_linearized_network():
    x, y, x_test = make_problem()
    module = build_mlp(3)
    solver = GradientDescent(lr=0.1, momentum=0, epochs=5, batch_size=None, schedule="constant")
    displacement = torch.zeros(
        compute_jacobian(module, x).shape[2], dtype=torch.float64, requires_grad=True
    )
    for _ in range(5):
        loss = nn.functional.cross_entropy(
            module(x).detach() + compute_jacobian(module, x) @ displacement, y
        )
        displacement = displacement - 0.1 * torch.autograd.grad(loss, displacement)[0]
    head = NTKHead(module, solver, offset=True).fit(x, y)
    assert head.report["kernel"] == "full"
    assert (
        compute_relative_error(
            head(x_test),
            (module(x_test) + compute_jacobian(module, x_test) @ displacement).detach(),
        )
        < 1e-10
    )


@pytest.mark.parametrize(
    "name",
    [
        *list(zoo.RULE_MODULES)[:3],
        "odd convolutions",
        "normalization layers",
        "unfused attention",
        "MultiheadAttention",
        "a class token",
        "LSTM",
        "a custom function",
        "a weight kept in a list",
    ],
)
def test_primal_matches_dual_on_edge_case_layers(name):
    module, x = zoo.build_case(name)
    y = torch.arange(7) % 2
    primal, dual = (NTKHead(module, Averaging(), "full", f).fit(x, y) for f in ("primal", "dual"))
    assert compute_relative_error(primal(x), dual(x)) < 1e-10
    is_fused = name == "LSTM" and primal.device.type == "cuda"
    is_opaque = is_fused or name in ("a custom function", "a weight kept in a list")
    expected_route = JVPRoute.DOUBLE_BACKWARD if is_opaque else JVPRoute.FORWARD_MODE
    assert primal._cache["network"].jvp_route == expected_route


def test_primal_matches_dual_on_float32_lstm():
    module, x = zoo.build_case("LSTM", dtype=torch.float32)
    y = torch.arange(7) % 2
    primal, dual = (NTKHead(module, Averaging(), "full", f).fit(x, y) for f in ("primal", "dual"))
    assert compute_relative_error(primal(x), dual(x)) < 1e-4


HEADS = {
    "dual": lambda module: NTKHead(module, Ridge(1.0), form="dual"),
    "rows": lambda module: NTKHead(module, Ridge(1.0), save_rows=True),
    "default": lambda module: NTKHead(module, Ridge()),
    "primal": lambda module: NTKHead(module, DESCENT, offset=True),
    "projected": lambda module: NTKHead(module, Ridge(1.0), projection=64),
    "finetune": lambda module: FineTune(module, DESCENT),
}


@pytest.mark.parametrize("name", HEADS)
def test_head_preserves_module_and_scores_match_across_interfaces(name, tmp_path):
    module, x = zoo.build_case("normalization layers", rows=12, dtype=torch.float32)
    module[0].requires_grad_(False)
    y, before = torch.arange(12) % 2, copy.deepcopy(module.train())
    with torch.inference_mode():
        head = HEADS[name](module).fit(x.clone(), y)
    scores = head(x)

    assert all(part.training for part in module.modules())
    assert all(p.grad is None and p.is_contiguous() for p in module.parameters())
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert compute_relative_error(torch.cat([head(x[:1]), head(x[1:])]), scores) < 1e-4

    loader = DataLoader(TensorDataset(x, head.predict(x)), batch_size=5)
    with silence_lightning():
        trainer = Trainer(logger=False, enable_progress_bar=False)
        assert compute_relative_error(torch.cat(trainer.predict(head, loader)), scores) < 1e-4
        assert trainer.test(head, loader, verbose=False)[0]["test_accuracy"] == 1

    head.save(tmp_path / "head")
    torch.manual_seed(5)
    reinitialized = zoo.build_normalization_layers()  # other weights, none frozen
    loaded = Learner.load(tmp_path / "head", module=reinitialized)
    assert compute_relative_error(loaded(x), scores) < 1e-6
    assert compute_relative_error(head.clone().fit(x, y)(x), scores) < 1e-5
    with pytest.raises(InputError, match="differs from the one that was fitted"):
        Learner.load(tmp_path / "head", module=nn.Linear(2, 2))


@pytest.mark.parametrize(
    "name",
    [
        "tied weights",
        "a class token",
        "wide convolutions",
        "odd convolutions",
        "a 3-D convolution",
        "a large sparse embedding",
        "a tied embedding",
        "LSTM",
        "rows routed to experts",
    ],
)
def test_primal_weights_give_the_scores_of_the_dual_coefficients(name):
    module, x = zoo.build_case(name, rows=9)
    for kernel, class_count in (("traced", 3), ("full", 2)):
        y = torch.arange(6) % class_count
        primal, dual = (
            NTKHead(module, Ridge(1.0), kernel, save_rows=save_rows).fit(x[:6], y)
            for save_rows in (False, True)
        )
        assert "weights" in primal.fitted and "coefficients" in dual.fitted
        assert compute_relative_error(primal(x), dual(x)) < 1e-6


@pytest.mark.parametrize(
    "settings",
    [{}, {"form": "dual"}, {"kernel": "full"}, {"kernel": "traced"}, {"save_rows": True}],
    ids=str,
)
def test_saved_head_holds_training_rows_only_on_request(settings, tmp_path):
    x, y, x_test = make_problem(dtype=torch.float32)
    head = NTKHead(MLP(width=32), MinNorm(), **settings).fit(x, y)
    head.save(tmp_path / "head")
    content = (tmp_path / "head").read_bytes()
    saved_row_count = sum(row.numpy().tobytes() in content for row in x)
    assert saved_row_count == (len(x) if settings.get("save_rows") else 0)
    assert compute_relative_error(Learner.load(tmp_path / "head")(x_test), head(x_test)) < 1e-6


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize(
    "architecture", [MLP(width=16), CNN(channels=4, width=8)], ids=["MLP", "CNN"]
)
def test_architecture_reloads_and_is_invariant_to_input_scale(name, architecture, tmp_path):
    torch.manual_seed(0)
    x, y = torch.randn(15, 1, 6, 6), torch.arange(15) % 3
    head = HEADS[name](architecture).fit(x, y)
    head.save(tmp_path / "head")
    assert compute_relative_error(Learner.load(tmp_path / "head")(x), head(x)) < 1e-6
    assert compute_relative_error(head.clone().fit(100 * x + 50, y)(100 * x + 50), head(x)) < 1e-3


def test_projection_estimates_the_kernel_and_is_off_by_default():
    module, x = zoo.build_case("wide convolutions", rows=8)
    head, exact = NTKHead(module, Ridge()), compute_reference_kernel(module, x)
    assert compute_relative_error(head.kernel(x), exact) < 1e-12
    errors = []
    for width in (32, 32_768):
        head = NTKHead(module, Ridge(), projection=width).fit(x, torch.arange(8) % 2)
        features = head._compute_sketch(head._build_kernel(head._get_network(x), "traced"), Rows(x))
        errors.append(compute_relative_error(2 * features @ features.T, exact))
    assert errors[1] < 0.02 < errors[0]


@pytest.mark.parametrize(("classes", "outputs"), [(3, 3), (2, 1), (2, 2)])
def test_finetuning_equals_a_plain_training_loop(classes, outputs):
    x, y, x_test = make_problem(classes)
    module = build_mlp(outputs)
    solver = GradientDescent(lr=0.3, epochs=6, batch_size=None, schedule="constant")
    head = FineTune(module, solver).fit(x, y)

    trained = copy.deepcopy(module)
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.3, momentum=0.9)
    for _ in range(6):
        optimizer.zero_grad()
        logits = nn.functional.pad(trained(x), (classes - outputs, 0))
        nn.functional.cross_entropy(logits, y).backward()
        optimizer.step()
    expected = nn.functional.pad(trained(x_test), (classes - outputs, 0)).softmax(1).detach()
    assert compute_relative_error(head.probabilities(x_test), expected) < 1e-10
    assert (
        compute_relative_error(head.to_module()(x_test).detach(), trained(x_test).detach()) < 1e-10
    )

    if classes == 3:
        start, end = (nn.utils.parameters_to_vector(m.parameters()) for m in (module, trained))
        with torch.no_grad():
            displacement, step = trained(x) - module(x), end - start
        expected_metrics = {
            "linearization_gap": compute_relative_error(
                compute_jacobian(module, x) @ step, displacement
            ),
            "weight_movement": compute_relative_error(end.detach(), start.detach()),
            "kernel_drift": compute_relative_error(
                compute_reference_kernel(trained, x), compute_reference_kernel(module, x)
            ),
        }
        assert {name: head.report[name] for name in expected_metrics} == pytest.approx(
            expected_metrics
        )


def test_linearization_gap_and_kernel_drift_shrink_with_width():
    x, y, _ = make_problem(2, dtype=torch.float32)
    solver = GradientDescent(loss=Squared(), epochs=30, batch_size=None)
    narrow, wide = (FineTune(MLP(width, depth=1), solver).fit(x, y).report for width in (8, 4096))
    assert wide["linearization_gap"] < narrow["linearization_gap"] / 5
    assert wide["kernel_drift"] < narrow["kernel_drift"] / 5


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda x, y: NTKHead(build_mlp(3).requires_grad_(False), Ridge()), "requires grad"),
        (lambda x, y: NTKHead("resnet18", Ridge()), "must be an nn.Module"),
        (lambda x, y: NTKHead(build_mlp(3), Ridge(), kernel="trace"), "traced, summed, full"),
        (
            lambda x, y: NTKHead(build_mlp(4), Ridge(), "full").fit(x, y),
            "4 outputs, and the task needs 3",
        ),
        (
            lambda x, y: NTKHead(build_mlp(3), Ridge()).fit(x[:, :5], y),
            r"fails on rows of shape \[5\]",
        ),
        (lambda x, y: NTKHead(build_mlp(3), Ridge()).fit(x, y)(x[:, :5]), "fitted on 6 features"),
        (lambda x, y: NTKHead(build_mlp(3), Ridge()).fit(x / x[4, 2].sub(x), y), "row 4, column 2"),
        (
            lambda x, y: NTKHead(build_mlp(3), Ridge()).fit(x, y)(x / x[4, 2].sub(x)),
            "row 4, column 2",
        ),
        (lambda x, y: NTKHead(build_mlp(3), DESCENT, save_rows=True), "needs the dual form"),
        (lambda x, y: NTKHead(CNN(), Ridge()).fit(x, y), "CNN needs images"),
        (lambda x, y: FineTune(build_mlp(3), Ridge()), "Use GradientDescent"),
        (lambda x, y: FineTune(build_mlp(1), DESCENT).fit(x, y), "1 outputs, and the task needs 3"),
        (
            lambda x, y: NTKHead(MLP(), Ridge()).fit(x.repeat(10**4, 1), y.repeat(10**4)),
            r"240,000 × 240,000 rows would need 2,304\.0 GB.*form='primal'",
        ),
    ],
)
def test_invalid_input_error_names_the_cause(invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call(*make_problem()[:2])


def test_kernel_ignores_reduced_matmul_precision():
    torch.manual_seed(0)
    layers = [nn.Conv2d(32, 64, 3), nn.BatchNorm2d(64), nn.Tanh(), nn.Conv2d(64, 64, 3), nn.Tanh()]
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 2)).eval()
    x, y = torch.randn(16, 32, 8, 8), torch.arange(16) % 2
    float64_module = copy.deepcopy(module).double()
    expected = NTKHead(float64_module, Ridge(1.0)).fit(x.double(), y, accelerator="cpu")(x.double())
    # Most CPUs ignore the setting, so also record the precision in effect during each pass.
    precisions = set()
    backend = torch.backends.mkldnn.matmul
    module.register_forward_hook(lambda *_: precisions.add(backend.fp32_precision))
    torch.set_float32_matmul_precision("medium")
    try:
        assert backend.fp32_precision == "bf16"
        head = NTKHead(module, Ridge(1.0))
        assert (
            compute_relative_error(
                head.kernel(x), compute_reference_kernel(float64_module, x.double())
            )
            < 1e-5
        )
        assert compute_relative_error(head.fit(x, y)(x), expected) < 1e-5
        assert precisions == {"ieee"}
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
