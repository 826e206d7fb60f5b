"""Encoding speed against sentence-transformers and a plain loop, and memory for a large pool.

`python -m benchmarks.encoding [sentences|startup|loop|products|accuracy|memory]`. All but
`products` and `memory` require the `encoders` extra, and $W2S_DATA with MNIST/raw, sst2/train.tsv,
sciq/train.json.gz and banking77/train.csv.gz. `memory` writes a temporary 3 GB file.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import psutil
import torch
from numpy.typing import NDArray
from torch.nn import functional
lazy from sentence_transformers import SentenceTransformer

from benchmarks.timing import measure_min_time, print_table
from w2s_torch import LinearProbe
from w2s_torch.encoders import EncoderConfig, Images, Texts, make_encoder
from w2s_torch.encoders.pretrained import has_bfloat16
from w2s_torch.encoders.weights import locate_model
from w2s_torch.solvers import Ridge
from w2s_torch.sources.builtin import Mnist
from w2s_torch.sources.text import TextFile
from w2s_torch.utils import devices

RESNET = "timm/resnet18.a1_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "distilbert/distilgpt2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
E5 = "intfloat/e5-small-v2"
BATCH_SIZE = 64
SENTENCE_CASES = [
    (MINILM, "SST-2", 1),
    (MINILM, "SST-2", 8),
    (MINILM, "SST-2", 64),
    (MINILM, "SST-2", 500),
    (MINILM, "SciQ", 8),
    (MINILM, "SciQ", 48),
    (E5, "SciQ", 8),
    (MPNET, "Banking77", 32),
]


def load_texts(data_name: str, row_count: int) -> list[str]:
    """Return a seeded sample of SST-2's sentences, SciQ's passages or Banking77's questions."""
    root = Path(os.environ["W2S_DATA"])
    if data_name == "SciQ":
        with gzip.open(root / "sciq" / "train.json.gz") as file:
            texts = [row["support"] for row in json.load(file) if row["support"]]
    elif data_name == "Banking77":
        texts = pd.read_csv(root / "banking77" / "train.csv.gz")["text"].tolist()
    else:
        lines = (root / "sst2" / "train.tsv").read_text("utf-8").splitlines()
        texts = [line.partition("\t")[0] for line in lines]
    texts = list(dict.fromkeys(texts))  # our encoder would encode a duplicate only once
    return [texts[row] for row in np.random.default_rng(0).permutation(len(texts))[:row_count]]


def load_rows(name: str, row_count: int) -> tuple[Any, NDArray]:
    """Return the first `row_count` inputs and labels: SST-2 for text models, or else MNIST."""
    root = Path(os.environ["W2S_DATA"])
    if name in (MINILM, GPT2):
        raw = TextFile(path=root / "sst2" / "train.tsv", header=["text", "label"]).read()
    else:
        raw = Mnist(root=str(root)).read()
    return raw.inputs.select(range(row_count)), raw.arrays["label"][:row_count].astype(int)


def build_baseline(name: str, size: int | None) -> Callable[[Any], torch.Tensor]:
    """Build the loop from the model's documentation: float32, batches of 64 in input order."""
    import timm
    import transformers

    if name == RESNET:
        model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
        settings = timm.data.resolve_data_config(model=model)
        image_size = size or settings["input_size"][-1]
        transform = timm.data.create_transform(
            **{**settings, "input_size": (3, image_size, image_size)}
        )
    else:
        model = transformers.AutoModel.from_pretrained(name).eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.eos_token
    device = devices.get_default_device()
    model.to(device)

    def encode_batch(batch: Images | Texts) -> torch.Tensor:
        if isinstance(batch, Images):
            images = [batch.open_image(row).convert("RGB") for row in range(len(batch))]
            return model(torch.stack([transform(image) for image in images]).to(device))
        tokens = tokenizer(batch.items, padding=True, truncation=True, return_tensors="pt")
        tokens = tokens.to(device)
        states, mask = model(**tokens).last_hidden_state, tokens["attention_mask"]
        return states[torch.arange(len(states)), mask.sum(1) - 1]

    @torch.inference_mode()
    def encode_all(inputs: Images | Texts) -> torch.Tensor:
        starts = range(0, len(inputs), BATCH_SIZE)
        batches = (range(start, min(start + BATCH_SIZE, len(inputs))) for start in starts)
        return torch.cat([encode_batch(inputs.select(batch)) for batch in batches]).cpu()

    return encode_all


def build_encoder(name: str, kind: str, **settings: Any) -> Callable[..., torch.Tensor]:
    """Build a function that encodes into an empty cache, so hashing and writing are timed."""
    encoder = make_encoder({"name": name, **settings}, kind)
    directory = tempfile.TemporaryDirectory()

    def encode_uncached(inputs: Images | Texts, cache: bool = True) -> torch.Tensor:
        os.environ["W2S_CACHE"] = tempfile.mkdtemp(dir=directory.name)
        return encoder(inputs.select(range(len(inputs))), cache)[:]

    return encode_uncached


def format_title(name: str, size: int | None) -> str:
    """Return the table label of a model and image size."""
    return name.partition("/")[2] + (f", {size} px" if size else "")


def measure_time[T](function: Callable[[], T]) -> tuple[float, T]:
    """Return the minimum time of up to 15 calls, which stop after half a second, and the result."""
    return measure_min_time(function, repeats=15, budget=0.5)


class Trial(NamedTuple):
    """One setting of `SentenceTransformer.encode`, with its time and its output."""

    seconds: float
    batch_size: int
    thread_count: int
    features: torch.Tensor


def tune_sentence_transformers(model: Any, texts: list[str]) -> Trial:
    """Find the fastest settings of `model.encode(texts)`.

    The batch size is halved, or else doubled, for as long as that is faster. For a call of under
    half a second, the thread count is then halved in the same way.
    """
    thread_count = torch.get_num_threads()

    def run_trial(batch_size: int, thread_count: int) -> Trial:
        torch.set_num_threads(thread_count)
        encode = partial(model.encode, texts, batch_size=batch_size, convert_to_tensor=True)
        seconds, features = measure_time(lambda: encode().cpu())
        return Trial(seconds, batch_size, thread_count, features)

    initial_size = min(devices.scale_chunk_size(8, model.device, 32), len(texts))
    best = run_trial(initial_size, thread_count)
    while best.batch_size > 1:
        if (trial := run_trial(best.batch_size // 2, thread_count)).seconds > best.seconds:
            break
        best = trial
    while initial_size <= best.batch_size < len(texts):
        if (trial := run_trial(2 * best.batch_size, thread_count)).seconds > best.seconds:
            break
        best = trial
    while best.seconds < 0.5 and best.thread_count > 1:
        if (trial := run_trial(best.batch_size, best.thread_count // 2)).seconds > best.seconds:
            break
        best = trial
    torch.set_num_threads(thread_count)
    return best


def get_model_directory(name: str) -> str:
    """Return the local directory of a model, so that no library's time includes a request."""
    return str(locate_model(EncoderConfig(name)))


def measure_sentences(
    cases: list[tuple[str, str, int]] = SENTENCE_CASES, device: torch.device | None = None
) -> Iterator[list[Any]]:
    """Yield the times of sentence-transformers and of our encoder on the same texts."""
    device = device or devices.get_default_device()
    precisions = ["float32", "bfloat16"] if has_bfloat16(device) else ["float32"]
    for name, model_cases in groupby(cases, key=itemgetter(0)):
        directory = get_model_directory(name)
        model = SentenceTransformer(directory, device=str(device))
        encoders = [
            build_encoder(directory, "text", precision=precision, device=str(device))
            for precision in precisions
        ]
        model.encode(["A first call."])
        for encode_rows in encoders:
            encode_rows(Texts(["A first call."]))  # loads the model
        for _, data_name, row_count in model_cases:
            inputs = Texts(load_texts(data_name, row_count))
            peer = tune_sentence_transformers(model, inputs.items)
            (seconds, features), *reduced = (
                measure_time(partial(encode_rows, inputs)) for encode_rows in encoders
            )
            errors = functional.normalize(features) - functional.normalize(peer.features)
            uncached = partial(encoders[0], inputs, cache=False)
            yield [
                Path(name).name,
                data_name,
                len(inputs),
                f"{peer.batch_size}, {peer.thread_count}",
                peer.seconds,
                seconds,
                f"{peer.seconds / seconds:.2f}×",
                f"{peer.seconds / measure_time(uncached)[0]:.2f}×" if seconds < 0.5 else "",
                f"{errors.norm(dim=1).max():.0e}",
                f"{peer.seconds / reduced[0][0]:.2f}×" if reduced else "",
            ]


def measure_startup() -> Iterator[list[Any]]:
    """Yield each library's time to load a model and encode one text, after the imports."""
    directory, texts = get_model_directory(MINILM), load_texts("SST-2", 1)
    yield [
        format_title(MINILM, None),
        measure_time(lambda: SentenceTransformer(directory).encode(texts))[0],
        measure_time(lambda: build_encoder(directory, "text")(Texts(texts)))[0],
    ]


def measure_loop() -> Iterator[list[Any]]:
    """Yield the throughput of the plain loop and of the encoder, for images and a causal model."""
    for name, size, row_count in [(RESNET, 96, 128), (RESNET, 224, 32), (GPT2, None, 64)]:
        row_count *= devices.scale_chunk_size(1, devices.get_default_device())
        inputs = load_rows(name, row_count)[0]
        results = []
        for encode_rows in build_baseline(name, size), build_encoder(name, inputs.kind, size=size):
            encode_rows(inputs.select(range(2)))  # loads the model
            results.append(measure_min_time(partial(encode_rows, inputs), repeats=2, budget=1.5))
        (baseline_seconds, expected), (seconds, features) = results
        yield [
            format_title(name, size),
            row_count,
            row_count / baseline_seconds,
            row_count / seconds,
            f"{baseline_seconds / seconds:.2f}×",
            f"{(features - expected).norm() / expected.norm():.0e}",
        ]


def measure_products() -> Iterator[list[Any]]:
    """Yield the CPU's rate in each dtype for the product in MiniLM's first feed-forward layer."""
    x, weight = torch.randn(1024, 384), torch.randn(1536, 384)
    x_bytes, operators = x.mul(16).add(128).to(torch.uint8), torch.ops.onednn
    packed_weight = operators.qlinear_prepack(weight.mul(8).to(torch.int8), None)
    quantization = torch.ones(len(weight)), torch.zeros(len(weight), dtype=torch.long)
    products = {
        "float32": partial(functional.linear, x, weight),
        "bfloat16": partial(functional.linear, x.bfloat16(), weight.bfloat16()),
        "int8": lambda: operators.qlinear_pointwise(
            x_bytes, 1.0, 128, packed_weight, *quantization, None, 1.0, 0, x.dtype, "none", [], ""
        ),
    }
    for dtype_name, product in products.items():
        yield [dtype_name, round(2 * x.numel() * len(weight) / measure_time(product)[0] / 1e9)]


def measure_accuracy(name: str = MINILM, row_count: int = 6900) -> Iterator[list[Any]]:
    """Yield the ten-fold ridge accuracy on SST-2 in each precision."""
    inputs, labels = load_rows(MINILM, row_count)
    folds, expected = np.arange(row_count) % 10, None
    for precision in ("float32", "bfloat16"):
        x = build_encoder(name, "text", precision=precision)(inputs)
        expected = x if expected is None else expected
        correct_count = 0
        for is_held_out in (folds == fold for fold in range(10)):
            probe = LinearProbe(Ridge()).fit(x[~is_held_out], labels[~is_held_out])
            predictions = np.asarray(probe.predict(x[is_held_out]))
            correct_count += int((predictions == labels[is_held_out]).sum())
        error = (x - expected).norm() / expected.norm()
        yield [precision, row_count, f"{100 * correct_count / row_count:.2f}", f"{error:.2%}"]


def measure_memory(pool_size: int = 1_000_000, feature_count: int = 768) -> Iterator[list[Any]]:
    """Yield the peak memory and duration of a run on a memory-mapped pool."""
    generator = np.random.default_rng(0)
    row_count = pool_size + 11_000
    labels = generator.integers(10, size=row_count)
    centers = generator.normal(size=(10, feature_count)).astype(np.float32) / 20
    with tempfile.TemporaryDirectory() as directory:
        strong = np.lib.format.open_memmap(
            f"{directory}/strong.npy", "w+", "f4", (row_count, feature_count)
        )
        for start in range(0, row_count, 10_000):
            block = centers[labels[start : start + 10_000]]
            strong[start : start + 10_000] = block + generator.random(block.shape, np.float32)
        np.save(f"{directory}/weak.npy", strong[:, :48])
        np.save(f"{directory}/label.npy", labels)
        del strong
        command = [Path(sys.executable).with_name("w2s"), "data=file", f"data.path={directory}"]
        command += [
            "data.n=1000",
            "data.n_test=10000",
            "strong=ridge",
            f"hydra.run.dir={directory}/run",
        ]
        start_time, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            memory_info = process.memory_info()
            peak = max(peak, memory_info.rss - memory_info.shared)  # excludes file-backed pages
            time.sleep(0.02)
        if process.returncode:
            raise SystemExit("The run failed.")
        yield [
            f"{pool_size:,} × {feature_count}",
            row_count * feature_count * 4 / 1e9,
            peak / 1e9,
            time.perf_counter() - start_time,
        ]


TABLES: dict[str, tuple[Callable[[], Iterator[list[Any]]], list[str]]] = {
    "sentences": (
        measure_sentences,
        [
            *("Model", "Texts", "Rows", "Its batch size, threads", "Its time, s", "Ours, s"),
            *("Speedup", "Without the cache", "Difference", "Speedup in bfloat16"),
        ],
    ),
    "startup": (measure_startup, ["Model", "Its time, s", "Ours, s"]),
    "loop": (
        measure_loop,
        ["Model", "Rows", "Plain, rows/s", "Ours, rows/s", "Speedup", "Difference"],
    ),
    "products": (measure_products, ["Dtype", "Billions of operations per second"]),
    "accuracy": (measure_accuracy, ["Precision", "Rows", "Accuracy, %", "Difference"]),
    "memory": (measure_memory, ["Pool", "Mapped, GB", "Peak beyond it, GB", "Seconds"]),
}

if __name__ == "__main__":
    for table in sys.argv[1:] or TABLES:
        if table in ("products", "memory") or "W2S_DATA" in os.environ:
            print_table(TABLES[table][1], TABLES[table][0]())
        else:
            print(f"Skipping {table}: W2S_DATA is not set.\n")
