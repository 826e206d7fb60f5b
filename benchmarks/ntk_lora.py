"""The time of an `NTKHead(Pretrained(...))` fit, beside one LoRA epoch of Hugging Face's `Trainer`.

    python -m benchmarks.ntk_lora [--model NAME]

Both run on the true labels of 2,000 TREC questions, with the same adapters, and include loading
the model and tokenizing. The data is read from the directory that `W2S_DATA` names.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import peft
import transformers

from w2s_torch import LinearProbe, NTKHead
from w2s_torch.encoders import Texts, encode
from w2s_torch.learners import LoRA, Pretrained
from w2s_torch.solvers import Logistic, Ridge

_TRAINING_ROWS, _TEST_ROWS = 2_000, 1_000


def run_trainer_epoch(model_name: str, texts: list[str], labels: list[int]) -> None:
    """Train rank-8 adapters on every linear layer for one epoch, with dynamic padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        model_name, num_labels=len(set(labels))
    )
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="SEQ_CLS")
    rows = [{**tokenizer(x), "label": y} for x, y in zip(texts, labels, strict=True)]
    with tempfile.TemporaryDirectory() as directory:
        arguments = transformers.TrainingArguments(
            directory,
            num_train_epochs=1,
            per_device_train_batch_size=32,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        transformers.Trainer(
            peft.get_peft_model(model, config),
            arguments,
            train_dataset=rows,
            processing_class=tokenizer,
        ).train()


def print_time(name: str, function: Callable[[], object]) -> None:
    start, cpu_start = time.perf_counter(), time.process_time()
    function()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    print(f"{name}: {cpu_seconds:.1f} CPU seconds, {seconds:.1f} seconds", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    model_name = parser.parse_args().model
    path = Path(os.environ["W2S_DATA"]) / "trec_rules" / "train.jsonl.gz"
    table = pd.read_json(path, lines=True).drop_duplicates("text")
    table = table.sample(_TRAINING_ROWS + _TEST_ROWS, random_state=0)
    train, test = table[:_TRAINING_ROWS], table[_TRAINING_ROWS:]
    texts, labels = train["text"].tolist(), train["label"].tolist()

    features = encode(Texts(table["text"].tolist()), model_name)
    head = NTKHead(Pretrained(model_name, LoRA()), Ridge())
    print_time("NTKHead", lambda: head.fit(texts, labels))
    predictions = {"NTKHead": head.predict(test["text"].tolist())}
    for solver in (Ridge(), Logistic()):
        probe = LinearProbe(solver).fit(features[:_TRAINING_ROWS], labels)
        predictions[f"{type(solver).__name__} probe"] = probe.predict(features[_TRAINING_ROWS:])
    for name, predicted in predictions.items():
        print(f"{name}: accuracy {(test['label'] == predicted.tolist()).mean():.3f}", flush=True)
    print_time("Trainer, one LoRA epoch", lambda: run_trainer_epoch(model_name, texts, labels))


if __name__ == "__main__":
    main()
