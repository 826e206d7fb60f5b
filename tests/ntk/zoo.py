"""Small modules that are edge cases for per-example gradients, and a dense reference kernel."""

import torch
from torch import nn


class FunctionModule(nn.Module):
    """A module with the given layers and parameters, whose forward pass is a given function."""

    def __init__(self, forward_function, **parts):
        super().__init__()
        self.forward_function = forward_function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if torch.is_tensor(part) else part)

    def forward(self, x):
        return self.forward_function(self, x)


class Cube(torch.autograd.Function):
    """Computes x³ with a backward pass only: no vmap rule and no forward-mode derivative."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, grad):
        return 3 * grad * context.saved_tensors[0] ** 2


def build_tied_layers():
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), nn.Linear(6, 2))


def build_tied_embedding():
    table, head = nn.Embedding(9, 4), nn.Linear(4, 9)
    head.weight = table.weight
    return FunctionModule(
        lambda m, x: m.head(m.table(x).tanh().mean(1))[:, :2], table=table, head=head
    )


def build_normalization_layers():
    batch = nn.BatchNorm2d(4)
    batch.running_mean.normal_()
    batch.running_var.uniform_(0.5, 2)
    convolutions = [nn.Conv2d(2, 4, 3), batch, nn.ReLU(inplace=True), nn.Conv2d(4, 4, 3, groups=2)]
    rest = [nn.GroupNorm(2, 4), nn.Dropout(), nn.Flatten(), nn.LayerNorm(24), nn.RMSNorm(24)]
    return nn.Sequential(*convolutions, *rest, nn.Linear(24, 2))


def build_pooled(*layers):
    return FunctionModule(
        lambda m, x: m.body(x).tanh().flatten(2).mean(2)[:, :2], body=nn.Sequential(*layers)
    )


def forward_with_class_token(m, x):
    x = torch.cat([m.token.expand(len(x), -1, -1), x], 1) + m.positions[:, : x.shape[1] + 1]
    return (m.block(x) * m.scale)[:, 0, :2]


def forward_routed(m, x):
    out, mask = x.new_zeros(len(x), 2), x[:, 0] > 0
    out[mask], out[~mask] = m.a(x[mask]), m.b(x[~mask])
    return out.tanh()


def forward_sorted(m, x):
    order = x[:, 0].argsort()
    return m.b(m.a(x[order]).tanh())[order.argsort()]


def build_aliased_weight():
    module = FunctionModule(lambda m, x: (m.a(x).tanh() @ m.hidden[0])[:, :2], a=nn.Linear(6, 6))
    module.hidden = [module.a.weight]
    return module


def build_encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


def make_two_layer_factory(forward_function, width=6):
    return lambda: FunctionModule(
        forward_function, a=nn.Linear(width, width), b=nn.Linear(width, 2)
    )


VECTOR_SHAPE, TOKEN_SHAPE, IMAGE_SHAPE = (6,), (5, 8), (2, 7, 6)

# Every parameter of these has a gradient rule.
RULE_MODULES = {
    "in-place ReLU": (make_two_layer_factory(lambda m, x: m.b(m.a(x).relu_())), VECTOR_SHAPE),
    "in-place ReLU on tokens": (
        make_two_layer_factory(lambda m, x: m.b(m.a(x).relu_()).mean(1), 8),
        TOKEN_SHAPE,
    ),
    "in-place on the input": (
        make_two_layer_factory(lambda m, x: m.b(m.a(x.mul_(2)).tanh())),
        VECTOR_SHAPE,
    ),
    "a layer called twice": (
        make_two_layer_factory(lambda m, x: m.b(m.a(m.a(x).tanh()).tanh())),
        VECTOR_SHAPE,
    ),
    "tied weights": (build_tied_layers, VECTOR_SHAPE),
    "a weight reused through @": (
        make_two_layer_factory(lambda m, x: m.b(m.a(x).tanh() @ m.a.weight)),
        VECTOR_SHAPE,
    ),
    "a weight kept in a list": (build_aliased_weight, VECTOR_SHAPE),
    "a bias used twice": (
        make_two_layer_factory(lambda m, x: m.b(m.a(x).tanh() * m.a.bias), 40),
        (40,),
    ),
    "a scalar bias": (
        lambda: FunctionModule(
            lambda m, x: torch.addmm(m.bias, x, m.weight).tanh()[:, :2],
            weight=torch.randn(6, 40),
            bias=torch.randn(1),
        ),
        VECTOR_SHAPE,
    ),
    "wide layers": (
        lambda: nn.Sequential(nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 40), nn.Linear(40, 2)),
        VECTOR_SHAPE,
    ),
    "an unused layer": (make_two_layer_factory(lambda m, x: m.b(x)), VECTOR_SHAPE),
    "a custom function": (
        make_two_layer_factory(lambda m, x: m.b(Cube.apply(m.a(x)))),
        VECTOR_SHAPE,
    ),
    "sequence first": (
        make_two_layer_factory(lambda m, x: m.b(m.a(x.transpose(0, 1)).tanh()).mean(0), 8),
        TOKEN_SHAPE,
    ),
    "sequence first, square": (
        make_two_layer_factory(lambda m, x: m.b(m.a(x.transpose(0, 1)).tanh()).mean(0), 8),
        (3, 8),
    ),
    "MultiheadAttention": (
        lambda: FunctionModule(
            lambda m, x: m.a(x, x, x)[0].mean(1)[:, :2],
            a=nn.MultiheadAttention(8, 2, batch_first=True),
        ),
        TOKEN_SHAPE,
    ),
    "cross-attention": (
        lambda: FunctionModule(
            lambda m, x: m.a(x[:, :2], x, x, need_weights=False)[0].mean(1)[:, :2],
            a=nn.MultiheadAttention(8, 2, batch_first=True),
        ),
        TOKEN_SHAPE,
    ),
    "a class token": (
        lambda: FunctionModule(
            forward_with_class_token,
            token=torch.randn(1, 1, 8),
            positions=torch.randn(1, 9, 8),
            scale=torch.randn(8),
            block=build_encoder_layer(),
        ),
        TOKEN_SHAPE,
    ),
    "unfused attention": (
        lambda: FunctionModule(
            lambda m, x: m.b(m.norm((m.a(x) @ x.mT).softmax(dim=-1) @ x)).mean(1),
            a=nn.Linear(8, 8),
            norm=nn.LayerNorm(8),
            b=nn.Linear(8, 2),
        ),
        TOKEN_SHAPE,
    ),
    "weight normalization": (
        lambda: nn.Sequential(
            nn.utils.parametrizations.weight_norm(nn.Linear(6, 5)), nn.Tanh(), nn.Linear(5, 2)
        ),
        VECTOR_SHAPE,
    ),
    "normalization layers": (build_normalization_layers, IMAGE_SHAPE),
    "wide convolutions": (
        lambda: build_pooled(nn.Conv2d(2, 40, 2, 2), nn.Conv2d(40, 60, 3, padding=1)),
        IMAGE_SHAPE,
    ),
    "odd convolutions": (
        lambda: build_pooled(
            nn.Conv2d(2, 3, (3, 2), (2, 1), (1, 2), (1, 2)),
            nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect"),
            nn.ConvTranspose2d(3, 2, 3, 2),
        ),
        IMAGE_SHAPE,
    ),
    "a convolution called twice": (
        lambda: build_pooled(*[nn.Conv1d(20, 20, 3), nn.Tanh()] * 2),
        (20, 5),
    ),
    "a 3-D convolution": (
        lambda: build_pooled(nn.Conv3d(2, 3, 2, padding=(1, 0, 1))),
        (2, 3, 4, 2),
    ),
    "frames folded into the batch": (
        lambda: FunctionModule(
            lambda m, x: m.a(x.flatten(0, 1)).tanh().reshape(len(x), -1, 2).mean(1),
            a=nn.Conv2d(2, 4, 3),
        ),
        (3, *IMAGE_SHAPE),
    ),
    "an embedding with padding": (
        lambda: FunctionModule(
            lambda m, x: m.table(x).tanh().mean(1), table=nn.Embedding(9, 2, padding_idx=0)
        ),
        "ids",
    ),
    "a large sparse embedding": (
        lambda: FunctionModule(
            lambda m, x: m.table(x).tanh().mean(1), table=nn.Embedding(500, 2, sparse=True)
        ),
        "ids",
    ),
    "a tied embedding": (build_tied_embedding, "ids"),
}

FALLBACK_MODULES = {
    "LSTM": (
        lambda: FunctionModule(lambda m, x: m.a(x)[0][:, -1], a=nn.LSTM(8, 2, batch_first=True)),
        TOKEN_SHAPE,
    ),
    "an unknown operation": (
        lambda: nn.Sequential(nn.Linear(6, 4), nn.PReLU(4), nn.Linear(4, 2)),
        VECTOR_SHAPE,
    ),
    "a weight on the left": (
        make_two_layer_factory(lambda m, x: m.b((m.a.weight @ x.T).T.tanh())),
        VECTOR_SHAPE,
    ),
    "rows routed to experts": (
        lambda: FunctionModule(forward_routed, a=nn.Linear(6, 2), b=nn.Linear(6, 2)),
        VECTOR_SHAPE,
    ),
    "rows sorted inside": (make_two_layer_factory(forward_sorted), VECTOR_SHAPE),
    "instance normalization": (
        lambda: build_pooled(nn.Conv2d(2, 3, 3), nn.InstanceNorm2d(3, affine=True)),
        IMAGE_SHAPE,
    ),
}
ALL_MODULES = RULE_MODULES | FALLBACK_MODULES


def build_case(name, rows=7, dtype=torch.float64):
    torch.manual_seed(0)
    factory, shape = ALL_MODULES[name]
    x = torch.randint(9, (rows, 4)) if shape == "ids" else torch.randn(rows, *shape, dtype=dtype)
    if name == "rows sorted inside":  # sorting must not permute the three sample rows
        x[:3, 0] = x[:3, 0].sort().values
    return factory().to(dtype).eval(), x


def compute_jacobian(module, x):
    """Return the float64 Jacobian [rows, outputs, parameters], by one backward pass per entry."""
    parameters = [p for p in module.parameters() if p.requires_grad]
    rows = []
    for i in range(len(x["input_ids"] if isinstance(x, dict) else x)):
        if isinstance(x, dict):
            outputs = module(**{name: part[i : i + 1] for name, part in x.items()}).logits
        else:
            outputs = module(x[i : i + 1].clone())
        grads = [
            torch.autograd.grad(output, parameters, retain_graph=True, materialize_grads=True)
            for output in outputs.flatten()
        ]
        rows.append(
            torch.stack(
                [
                    torch.cat([g.to_dense().flatten() for g in output_grads])
                    for output_grads in grads
                ]
            )
        )
    return torch.stack(rows).double()


def compute_reference_kernel(module, x, x2=None, kind="traced"):
    a = compute_jacobian(module, x)
    b = a if x2 is None else compute_jacobian(module, x2)
    formula = {"traced": "iop,jop->ij", "summed": "iop,jqp->ij", "full": "iop,jqp->iojq"}[kind]
    return torch.einsum(formula, a, b)


def compute_relative_error(actual, expected):
    expected = torch.as_tensor(expected).double()
    assert actual.shape == expected.shape
    return float((actual.cpu() - expected).norm() / expected.norm())
