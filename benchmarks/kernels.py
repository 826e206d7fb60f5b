"""Tangent kernels against torch.func and torchjd: `python -m benchmarks.kernels [PATTERN ...]`.

The cases whose names contain a pattern are run. On a CPU, each measurement runs in a new process,
which isolates its peak memory. On a GPU, the kernels have four times the rows. All methods compute
in IEEE float32, without TF32.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise

import psutil
import timm
import torch
import torchvision
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.func import functional_call, grad, jacrev, vmap
from torchjd.autogram import Engine

from benchmarks.timing import measure_min_time, print_table
from w2s_torch import FineTune, NTKHead
from w2s_torch.learners import CNN, MLP
from w2s_torch.solvers import GradientDescent, Ridge
from w2s_torch.utils import devices, memory


class TokenPooling(nn.Module):
    def __init__(self, use_first_token):
        super().__init__()
        self.use_first_token = use_first_token

    def forward(self, x):
        return x[:, 0] if self.use_first_token else x.mean(1)


class FrozenBatchNorm(nn.Module):
    """BatchNorm in evaluation mode, for torchjd, which rejects `nn.BatchNorm2d`."""

    def __init__(self, norm):
        super().__init__()
        self.weight, self.bias = norm.weight, norm.bias
        self.mean, self.variance = norm.running_mean, norm.running_var

    def forward(self, x):
        return nn.functional.batch_norm(x, self.mean, self.variance, self.weight, self.bias)


def build_mlp(output_count, widths=(384, 1024, 1024)):
    hidden = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], output_count)), widths[:1]


def build_cnn(output_count, shape=(1, 28, 28), channels=32, width=128):
    return CNN(channels=channels, width=width).build(shape, output_count), shape


def build_resnet(output_count):
    return torchvision.models.resnet18(num_classes=output_count), (3, 224, 224)


def build_resnet_layer4(output_count):
    resnet, _ = build_resnet(output_count)
    return nn.Sequential(resnet.layer4, resnet.avgpool, nn.Flatten(), resnet.fc), (256, 14, 14)


def build_vit_block(output_count, use_first_token=True):
    block = timm.models.vision_transformer.Block(384, 6, qkv_bias=True)
    block.attn.fused_attn = False  # vmap has no rule for fused attention on a CPU
    head = [nn.LayerNorm(384), TokenPooling(use_first_token), nn.Linear(384, output_count)]
    return nn.Sequential(block, *head), (197, 384)


def build_mean_pooled_block(output_count):
    return build_vit_block(output_count, use_first_token=False)


KERNEL_CASES = {
    "MLP 384-1024-1024": (build_mlp, 1, 256),
    "Small CNN, 1 output": (build_cnn, 1, 1024),
    "Small CNN, 10 outputs": (build_cnn, 10, 256),
    "ResNet-18 layer4, 1 output": (build_resnet_layer4, 1, 128),
    "ResNet-18 layer4, 10 outputs": (build_resnet_layer4, 10, 16),
    "ViT-S block, CLS pooling": (build_vit_block, 1, 384),
    "ViT-S block, mean pooling": (build_mean_pooled_block, 1, 128),
    "Whole ResNet-18": (build_resnet, 1, 32),
}
# Do not tune on these shapes: they show whether the speedups above generalize.
HELD_OUT_CASES = {
    "Held out: MLP 512-768-768": (partial(build_mlp, widths=(512, 768, 768)), 1, 384),
    "Held out: MLP 256-1536-512": (partial(build_mlp, widths=(256, 1536, 512)), 1, 320),
    "Held out: MLP 784-512-512-512": (partial(build_mlp, widths=(784, 512, 512, 512)), 1, 512),
    "Held out: MLP 768-2048": (partial(build_mlp, widths=(768, 2048)), 1, 192),
    "Held out: CNN 3×32×32": (partial(build_cnn, shape=(3, 32, 32)), 1, 768),
    "Held out: CNN 1×20×20": (
        partial(build_cnn, shape=(1, 20, 20), channels=24, width=192),
        1,
        1280,
    ),
    "Held out: CNN 3×24×24, 5 outputs": (
        partial(build_cnn, shape=(3, 24, 24), channels=48),
        5,
        192,
    ),
}
FIT_CASES = {
    "Fit: MLP": (MLP(), (384,), 1000),
    "Fit: small CNN": (CNN(), (1, 28, 28), 500),
}
UPDATE_CASES = {
    "Step: MLP": (build_mlp, 10, 128),
    "Step: small CNN": (build_cnn, 10, 128),
    "Step: ResNet-18 layer4": (build_resnet_layer4, 10, 32),
    "Step: ViT-S block, mean": (build_mean_pooled_block, 10, 16),
    "Step: ViT-S block, CLS": (build_vit_block, 10, 16),
}


def compute_head_kernel(module, x):
    """Run `NTKHead.kernel`, including its module copy, trial pass and correctness check."""
    return NTKHead(module, Ridge()).kernel(x)


def compute_jacobians(module, x, differentiate, squeeze):
    def compute_outputs(parameters, row):
        values = functional_call(module, parameters, (row[None],))[0]
        return values[0] if squeeze else values

    parameters = {name: p.detach() for name, p in module.named_parameters()}
    return vmap(differentiate(compute_outputs), (None, 0))(parameters, x).values()


def compute_vmap_kernel(module, x):
    """Compute one Jacobian, and sum J·Jᵀ over the parameters without concatenating them."""
    has_one_output = module(x[:1]).numel() == 1
    parts = (
        part.flatten(1)
        for part in compute_jacobians(module, x, grad if has_one_output else jacrev, has_one_output)
    )
    return sum(part @ part.T for part in parts)


def compute_contraction_kernel(module, x):
    """Compute the traced Jacobian contraction of PyTorch's tutorial on neural tangent kernels."""
    left, right = (compute_jacobians(module, x, jacrev, False) for _ in range(2))
    pairs = zip(left, right, strict=True)
    return sum(torch.einsum("Naf,Maf->NM", a.flatten(2), b.flatten(2)) for a, b in pairs)


def compute_torchjd_kernel(module, x):
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d):
                setattr(parent, name, FrozenBatchNorm(child))
            child.inplace = False  # its hooks need the output of each layer intact
    engine = Engine(module, batch_dim=0)
    outputs = module(x)
    return torch.einsum("iojo->ij", engine.compute_gramian(outputs).reshape(2 * outputs.shape))


PEERS = {
    "vmap(grad)": compute_vmap_kernel,
    "Tutorial": compute_contraction_kernel,
    "torchjd": compute_torchjd_kernel,
}


def measure_kernel(method, build_network, output_count, row_count):
    """Return the seconds, the added peak gigabytes, and the kernel's leading 64 × 64 block."""
    torch.manual_seed(0)
    module, shape = build_network(output_count)
    device = devices.get_default_device()
    module, x = module.eval().to(device), torch.randn(row_count, *shape, device=device)
    if x.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    initial_bytes = (
        torch.cuda.memory_allocated() if x.is_cuda else psutil.Process().memory_info().rss
    )
    # The peers keep cuDNN's nondeterministic algorithms, which `NTKHead` does not use.
    with devices.override_attribute(torch.backends.cudnn.conv, "fp32_precision", "ieee"):
        method(build_network(output_count)[0].eval().to(device), x[:2])
        seconds, kernel = measure_min_time(
            lambda: method(module, x), repeats=5 if x.is_cuda else 30, budget=4.0
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    added_bytes = (torch.cuda.max_memory_allocated() if x.is_cuda else peak) - initial_bytes
    return seconds, added_bytes / 1e9, kernel[:64, :64].detach().cpu().numpy()


def measure_in_isolation(*arguments):
    """Run `measure_kernel` so that earlier measurements do not affect its peak memory."""
    if devices.get_default_device().type == "cuda":
        torch.cuda.empty_cache()
        return measure_kernel(*arguments)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["timm", "torchjd.autogram", "w2s_torch.learners.ntk"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(measure_kernel, *arguments).result()


def compare_kernels(name, peer_names, row_fraction=1.0):
    build_network, output_count, row_count = (KERNEL_CASES | HELD_OUT_CASES)[name]
    device = devices.get_default_device()
    row_count = round(row_fraction * devices.scale_chunk_size(row_count, device, 4))
    case = build_network, output_count, row_count
    runs = {"ours": measure_in_isolation(compute_head_kernel, *case)}
    available_gigabytes = memory.get_available_memory(device) / 1e9
    for peer in peer_names:
        # The tutorial's contraction holds two Jacobians.
        if peer != "Tutorial" or 2.2 * runs["vmap(grad)"][1] < 0.7 * available_gigabytes:
            runs[peer] = measure_in_isolation(PEERS[peer], *case)
    cells = [
        "{:.3g} s, {:.2f} GB".format(*runs[method]) if method in runs else "too large"
        for method in ("ours", *peer_names)
    ]
    seconds, _, kernel = runs["ours"]
    difference = max(abs(kernel - run[2]).max() for run in runs.values()) / abs(kernel).max()
    return name, row_count, *cells, f"{runs['vmap(grad)'][0] / seconds:.1f}×", f"{difference:.0e}"


def compare_dual_fits(name):
    """Time a dual fit of 10 classes and the scoring of as many new rows, by stored form."""
    architecture, shape, row_count = FIT_CASES[name]
    x, new_x = torch.randn(2, row_count, *shape, generator=torch.Generator().manual_seed(0))
    heads = [NTKHead(architecture, Ridge(), save_rows=flag) for flag in (False, True)]
    calls = [partial(head.fit, x, torch.arange(row_count) % 10) for head in heads]
    calls += [partial(head.compute_scores, new_x) for head in heads]
    return name, row_count, *(measure_min_time(call, 3)[0] for call in calls)


def measure_update_time(head, x, y, class_count):
    """Return the minimum seconds between two updates of a fit, including Lightning's overhead."""
    times = []
    callback = LambdaCallback(on_train_batch_end=lambda *_: times.append(time.perf_counter()))
    head.fit(x, y, classes=list(range(class_count)), callbacks=[callback])
    return min(end - start for start, end in pairwise(times))


def compare_updates(name):
    """Time one Adam update in `NTKHead`, in `FineTune` and in a plain PyTorch loop."""
    build_network, output_count, row_count = UPDATE_CASES[name]
    module, shape = build_network(output_count)
    x, y = torch.randn(row_count, *shape), torch.arange(row_count) % output_count
    module, x, y = (item.to(devices.get_default_device()) for item in (module, x, y))
    solver = GradientDescent(optimizer="adam", lr=1e-5, epochs=20, batch_size=row_count)
    heads = NTKHead(module, solver), FineTune(module, solver)
    optimizer = torch.optim.Adam(module.eval().parameters(), lr=1e-5)

    def run_plain_update():
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x), y).backward()
        optimizer.step()

    primal_ms, finetune_ms = (1e3 * measure_update_time(head, x, y, output_count) for head in heads)
    plain_ms = 1e3 * measure_min_time(run_plain_update, 50, 2.0)[0]
    return name, row_count, primal_ms, finetune_ms, plain_ms, f"{primal_ms / finetune_ms:.2f}×"


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="run the cases whose names contain one")
    parser.add_argument("--vmap-only", action="store_true", help="skip the other peers")
    parser.add_argument("--row-fraction", type=float, default=1.0, help="scale the kernels' rows")
    options = parser.parse_args(arguments)

    def select_cases(names):
        patterns = options.patterns or [""]
        return [name for name in names if any(pattern in name for pattern in patterns)]

    peer_names = ["vmap(grad)"] if options.vmap_only else list(PEERS)
    header = ["Kernel", "Rows", "NTKHead.kernel", *peer_names, "Speedup", "Relative difference"]
    if names := select_cases(KERNEL_CASES | HELD_OUT_CASES):
        rows = (compare_kernels(name, peer_names, options.row_fraction) for name in names)
        print_table(header, rows)
    for name in select_cases(["MLP, 10,000 rows"]):
        print_table(
            ["Kernel", "Seconds", "GB"],
            [(name, *measure_in_isolation(compute_head_kernel, build_mlp, 1, 10_000)[:2])],
        )
    if names := select_cases(FIT_CASES):
        header = ["Fit", "Rows", "Fit, s", "With save_rows", "Scoring, s", "With save_rows"]
        print_table(header, map(compare_dual_fits, names))
    if select_cases(UPDATE_CASES):
        header = ["Update", "Batch", "Primal ms", "FineTune ms", "Plain loop ms", "Primal/FineTune"]
        print_table(header, map(compare_updates, select_cases(UPDATE_CASES)))


if __name__ == "__main__":
    main(sys.argv[1:])
