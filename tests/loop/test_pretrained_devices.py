"""Students on pretrained models give the CPU's scores on a simulated accelerator."""

import numpy as np
import pytest
from PIL import Image
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.testing import assert_close

from tests.conftest import WORDS
from tests.simulated_accelerator import simulate_accelerator
from w2s_torch import Choices, FineTune, LinearProbe, NTKHead, W2SData, weak_to_strong
from w2s_torch.learners import LoRA, Pretrained
from w2s_torch.loop import KernelAuto, Plain, Relabel
from w2s_torch.solvers import GradientDescent, Ridge

SOLVER = GradientDescent(optimizer="adamw", lr=0.003, epochs=1, batch_size=20)
pytestmark = pytest.mark.filterwarnings(r"ignore:::lightning\.")


def make_data(kind):
    generator = np.random.default_rng(0)
    y = generator.integers(2, size=70)
    weak = np.eye(2)[y] + 0.4 * generator.normal(size=(len(y), 2))
    strong = [
        " ".join([*generator.choice(WORDS[6:], 2 + i % 3), WORDS[3 * c]]) for i, c in enumerate(y)
    ]
    if kind == "image":
        pixels = generator.integers(128, size=(len(y), 8, 8, 3)) + 100 * y[:, None, None, None]
        strong = [Image.fromarray(image) for image in pixels.astype(np.uint8)]
    if kind == "choice":
        weak = Choices(weak[:, :, None])
        strong = Choices(
            [
                np.roll([f"{text} fine", f"{text} dull"], c)
                for text, c in zip(strong, y, strict=True)
            ]
        )
    return W2SData.from_arrays(weak=weak, strong=strong, label=y, n=20, n_test=10)


@pytest.mark.parametrize(
    ("kind", "name", "lora", "head", "method"),
    [
        ("text", "bert", None, FineTune, Relabel("none")),
        ("choice", "gpt2", LoRA(rank=2), FineTune, Relabel("train")),
        ("image", "test_resnet", None, FineTune, Relabel("none")),
        ("text", "bert", LoRA(rank=2), NTKHead, KernelAuto("none")),
        ("image", "test_vit", LoRA(rank=2), NTKHead, Plain()),
    ],
)
def test_student_equals_the_cpu(models, kind, name, lora, head, method):
    data = make_data(kind)
    model = Pretrained(models / name, lora, size=32 if name == "test_resnet" else None)
    strong = head(model, SOLVER if head is FineTune else Ridge())

    def compute_scores(**trainer):
        settings = {"method": method, "arms": ["weak", "student"], **trainer}
        student = weak_to_strong(data, LinearProbe(Ridge()), strong, **settings).student
        return student.compute_scores(data.test.strong)

    expected, devices = compute_scores(accelerator="cpu"), []

    def record_device(module, _):
        if isinstance(module, nn.LayerNorm | nn.BatchNorm2d):
            devices.append(module.weight.device)

    with simulate_accelerator() as accelerator, register_module_forward_pre_hook(record_device):
        actual = compute_scores()
    assert devices[-1] == accelerator.device  # the first calls are self-checks on the host
    assert_close(actual, expected, atol=0.01, rtol=0.01)
