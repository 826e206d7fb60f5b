"""CPU time of a causal model on choice rows, against a padded reward-model loop.

    python benchmarks/choices.py SCIQ_DIRECTORY

The prompt is SciQ's support passage and question, and the choices are its answers. Both sides run
the same questions through distilgpt2 in float32, on one thread, without dropout.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from w2s_torch import FineTune
from w2s_torch.data.choices import Choices
from w2s_torch.data.inputs import Texts
from w2s_torch.encoders import make_encoder
from w2s_torch.learners import Pretrained
from w2s_torch.solvers import GradientDescent
from w2s_torch.sources.sciq import SciQ

MODEL = "distilbert/distilgpt2"
QUESTION_COUNT, BATCH_SIZE, MAX_PROMPT_WORDS, LR = 16, 8, 100, 5e-5

type Question = list[tuple[str, str]]


def read_questions(root: str) -> list[Question]:
    """Return the first questions with a short support passage, with the correct answer first."""
    raw = SciQ(root=root, form="multiple_choice", template="{support} {question} {answer}").read()
    assert raw.choices is not None
    questions, start = [], 0
    for count, label in zip(raw.choices.counts.tolist(), raw.arrays["label"], strict=True):
        rows, start = raw.inputs.items[start : start + count], start + count
        if count == 4 and 30 <= len(rows[0][0].split()) <= MAX_PROMPT_WORDS:
            questions.append([rows.pop(label), *rows])
    return questions[:QUESTION_COUNT]


def measure_seconds(function: Callable[[], Any]) -> float:
    """Return the CPU seconds of a call."""
    start = time.process_time()
    function()
    return time.process_time() - start


def load_reward_model() -> tuple[Any, Callable[[list[Question]], Any]]:
    """Return transformers' sequence classifier, and its padded tokenization of a batch."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=1, pad_token_id=tokenizer.eos_token_id, use_cache=False
    )

    def tokenize(batch: list[Question]) -> Any:
        texts = ["\n".join(row) for question in batch for row in question]
        return tokenizer(texts, padding=True, return_tensors="pt")

    return model.eval(), tokenize


def split_batches(questions: list[Question]) -> list[list[Question]]:
    """Return consecutive batches of `BATCH_SIZE` questions."""
    return [questions[start : start + BATCH_SIZE] for start in range(0, len(questions), BATCH_SIZE)]


def finetune_padded(questions: list[Question]) -> None:
    """Load the model, and train it for one epoch with a softmax over each question's scores."""
    model, tokenize = load_reward_model()
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
    for batch in split_batches(questions):
        scores = model(**tokenize(batch)).logits.view(len(batch), -1)
        functional.cross_entropy(scores, torch.zeros(len(batch), dtype=torch.long)).backward()
        optimizer.step()
        optimizer.zero_grad()


def finetune_shared(questions: list[Question]) -> None:
    """Run the same training through `FineTune`."""
    prompts = [question[0][0] for question in questions]
    choices = Choices([[answer for _, answer in question] for question in questions], prompts)
    solver = GradientDescent(optimizer="adamw", lr=LR, epochs=1, batch_size=BATCH_SIZE)
    FineTune(Pretrained(MODEL), solver).fit(choices, [0] * len(questions), accelerator="cpu")


def compare_encoding(questions: list[Question]) -> tuple[float, float, float]:
    """Return the seconds of both loaded models, and the relative difference of their features."""
    model, tokenize = load_reward_model()
    encoder = make_encoder({"name": MODEL, "device": "cpu", "precision": "float32"}, "text")
    encoder(Texts(questions[0]), cache=False)
    features = {}

    @torch.no_grad()
    def encode_padded() -> None:
        parts = []
        for inputs in map(tokenize, split_batches(questions)):
            states = model.transformer(**inputs).last_hidden_state
            parts.append(states[range(len(states)), inputs["attention_mask"].sum(1) - 1])
        features["padded"] = torch.cat(parts)

    def encode_shared() -> None:
        texts = Texts([row for question in questions for row in question])
        features["shared"] = encoder(texts, cache=False)[:]

    seconds = measure_seconds(encode_padded), measure_seconds(encode_shared)
    difference = (features["shared"] - features["padded"]).norm() / features["padded"].norm()
    return *seconds, float(difference)


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="the directory of SciQ's JSON files")
    root = parser.parse_args().root
    torch.set_num_threads(1)
    warm_up = [[("a", "b"), ("a", "c")]] * 2  # neither side pays for the imports
    finetune_padded(warm_up)
    finetune_shared(warm_up)
    print("| Job | Choices | Padded, s | Ours, s | Ratio | Difference |\n" + "|---" * 6 + "|")
    all_questions = read_questions(root)
    for choice_count in (2, 4):
        questions = [question[:choice_count] for question in all_questions]
        padded, ours = (
            measure_seconds(lambda: finetune(questions))  # noqa: B023
            for finetune in (finetune_padded, finetune_shared)
        )
        print(
            f"| Finetuning | {choice_count} | {padded:.2f} | {ours:.2f} | {padded / ours:.1f} | |"
        )
        padded, ours, difference = compare_encoding(questions)
        cells = f"{padded:.2f} | {ours:.2f} | {padded / ours:.1f} | {difference:.0e}"
        print(f"| Encoding | {choice_count} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
