"""The fits that `benchmarks.finetuning` compares. Each starts from files and raw inputs."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import numpy as np
import torch
from lightning import Callback
from numpy.typing import NDArray
from torch.utils.data import DataLoader
lazy import peft
lazy import timm
lazy import transformers
lazy from PIL import Image
lazy from transformers.trainer_pt_utils import get_length_grouped_indices

from w2s_torch import FineTune
from w2s_torch.learners import LoRA, Pretrained
from w2s_torch.learners.pretrained import DEFAULT_SOLVER

LR, LORA_RANK, MAX_LENGTH, IMAGE_SIZE = 2e-5, 8, 512, 96
type Batches = list[list[int]]


@dataclass(frozen=True)
class Job:
    """One epoch of AdamW with clipping and a cosine schedule, without dropout.

    Attributes:
        model: A model's name or directory.
        uses_lora: Train adapters on every linear layer, in place of all weights.
        inputs: Texts, or an array of images.
        labels: Their class indices.
        batch_size: Rows in each update.
        device: "cpu" for float32, or "cuda" for bfloat16 autocast.
    """

    model: str
    uses_lora: bool
    inputs: Sequence[str] | NDArray
    labels: NDArray
    batch_size: int
    device: str = "cpu"


class _BatchRecorder(Callback):
    def __init__(self) -> None:
        self.batches: Batches = []

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        self.batches.append(batch.indices.tolist())


def fit_finetune(job: Job) -> Batches:
    """Fit with `FineTune`, and return the row indices of its batches."""
    is_image = isinstance(job.inputs, np.ndarray)
    limits: dict[str, Any] = {"size": IMAGE_SIZE} if is_image else {"max_length": MAX_LENGTH}
    model = Pretrained(job.model, LoRA(LORA_RANK) if job.uses_lora else None, **limits)
    solver = replace(DEFAULT_SOLVER, lr=LR, epochs=1, batch_size=job.batch_size)
    recorder = _BatchRecorder()
    FineTune(model, solver).fit(
        job.inputs, job.labels, accelerator=job.device, callbacks=[recorder]
    )
    return recorder.batches


def fit_trainer(job: Job, batches: Batches | None) -> None:
    """Fit with Hugging Face's `Trainer`, padding each batch to its longest row.

    Args:
        job: The model and the rows.
        batches: The row indices of each batch. None uses the order of `group_by_length`, with the
            50 batches in a group that it uses for a large data set.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    config = transformers.AutoConfig.from_pretrained(job.model)
    config.update({name: 0.0 for name in config.to_dict() if _is_dropout_setting(config, name)})
    config.num_labels, config.pad_token_id = int(job.labels.max()) + 1, tokenizer.pad_token_id
    config.use_cache = False
    model: Any = transformers.AutoModelForSequenceClassification.from_pretrained(
        job.model, config=config, dtype=torch.float32
    )
    if job.uses_lora:
        settings = {"r": LORA_RANK, "lora_alpha": 2 * LORA_RANK, "target_modules": "all-linear"}
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", **settings))
    ids = tokenizer(list(job.inputs), truncation=True, max_length=MAX_LENGTH)["input_ids"]
    rows: Any = [{"input_ids": x, "label": int(y)} for x, y in zip(ids, job.labels, strict=True)]
    if batches is None:
        generator = torch.Generator().manual_seed(0)
        order = get_length_grouped_indices(list(map(len, ids)), job.batch_size, 50, generator)
        batches = list(map(list, batched(order, job.batch_size, strict=False)))
    loader = DataLoader(
        rows,
        batch_sampler=batches,
        collate_fn=transformers.DataCollatorWithPadding(tokenizer),
        pin_memory=job.device == "cuda",
    )

    class FixedBatchTrainer(transformers.Trainer):
        def get_train_dataloader(self) -> DataLoader:
            return loader

    with tempfile.TemporaryDirectory() as output_directory:
        arguments = transformers.TrainingArguments(
            output_directory,
            per_device_train_batch_size=job.batch_size,
            num_train_epochs=1,
            optim="adamw_torch_fused",
            learning_rate=LR,
            lr_scheduler_type="cosine",
            warmup_steps=round(DEFAULT_SOLVER.warmup * len(batches)),
            max_grad_norm=1.0,
            use_cpu=job.device == "cpu",
            bf16=job.device == "cuda",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = FixedBatchTrainer(model, arguments, train_dataset=rows)
        trainer.remove_callback(transformers.PrinterCallback)
        assert trainer.train().global_step == len(batches)


def _is_dropout_setting(config: Any, name: str) -> bool:
    return "drop" in name and isinstance(getattr(config, name, None), float)


def fit_image_loop(job: Job, batches: Batches) -> None:
    """Fit a timm model in a plain channels-last loop, with frozen batch statistics."""
    class_count = int(job.labels.max()) + 1
    model = timm.create_model(f"hf-hub:{job.model}", pretrained=True, num_classes=class_count)
    model.eval().to(memory_format=torch.channels_last)
    settings = timm.data.resolve_data_config(model=model)
    transform = timm.data.create_transform(**settings | {"input_size": (3, IMAGE_SIZE, IMAGE_SIZE)})
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0.0, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    images = np.asarray(job.inputs)
    for batch in batches:
        pixels = torch.stack([transform(Image.fromarray(x).convert("RGB")) for x in images[batch]])
        scores = model(pixels.contiguous(memory_format=torch.channels_last))
        torch.nn.functional.cross_entropy(scores, torch.from_numpy(job.labels[batch])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
