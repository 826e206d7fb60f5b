import json

import numpy as np
import pandas as pd
import pytest
import torch

from tests.conftest import WORDS
from w2s_torch import FineTune, InputError, load_student
from w2s_torch.data.choices import Choices
from w2s_torch.learners import Pretrained
from w2s_torch.solvers import GradientDescent
from w2s_torch.sources.choices import MultipleChoice, Preference
from w2s_torch.sources.sciq import SciQ

TFIDF = {"strong": "tfidf"}


def make_table(row_count=60):
    """Three rows for each prompt, with 2 to 4 choices, of which the correct one says "good"."""
    rows = []
    for row in range(row_count):
        choices = [f"bad {WORDS[(row + index) % 8]}" for index in range(2 + row % 3)]
        label = row // 3 % len(choices)
        choices[label] = choices[label].replace("bad", "good")
        rows.append({"prompt": f"question {row // 3}", "choices": choices, "label": label})
    return pd.DataFrame(rows)


def make_preferences(row_count=60):
    return pd.DataFrame(
        {side: [f"{side} item{row}" for row in range(row_count)] for side in ("chosen", "rejected")}
    )


def get_splits(data):
    return [data.clean, data.pool, data.test]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx", "columns", "dataset"])
def test_every_format_gives_the_same_questions(tmp_path, suffix):
    table, path = make_table(), tmp_path / f"table.{suffix}"
    table["weak_probs"] = [[1 / len(choices)] * len(choices) for choices in table.choices]
    settings = {"path": path}
    if suffix == "dataset":
        settings = {"dataset": pytest.importorskip("datasets").Dataset.from_pandas(table)}
    elif suffix == "columns":
        wide = table.drop(columns="choices").join(
            pd.DataFrame(list(table.choices), columns=[*"abcd"])
        )
        wide.assign(label=[chr(65 + label) for label in table.label]).to_csv(tmp_path / "wide.csv")
        settings = {"path": tmp_path / "wide.csv", "columns": {"choices": [*"abcd"]}}
    elif suffix == "jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, {"csv": "to_csv", "parquet": "to_parquet", "xlsx": "to_excel"}[suffix])(path)
    source = MultipleChoice(**settings, **TFIDF)
    expected = [(row.prompt, choice) for row in table.itertuples() for choice in row.choices]
    assert source.read().inputs.items == expected
    data = source.load()
    pool = table.iloc[data.pool.index]
    assert data.ground_truth.pool.tolist() == pool.label.tolist()
    assert (data.pool.teacher_probabilities > 0).sum(1).tolist() == list(map(len, pool.choices))


@pytest.mark.parametrize("has_splits", [False, True])
def test_rows_of_one_question_stay_in_one_split(has_splits):
    table = make_table()
    if has_splits:
        table["split"] = ["train"] * 40 + ["test"] * 20
    data = MultipleChoice(dataset=table, n=10, **TFIDF).load()
    prompts = [set(table.prompt[split.index]) for split in get_splits(data)]
    assert all(prompts) and sum(map(len, prompts)) == len(set.union(*prompts))
    assert has_splits == any("1 of the 60 rows repeat a question" in note for note in data.notes)


def test_an_instruction_that_all_rows_share_is_not_a_question():
    data = Preference(dataset=make_preferences().assign(prompt="Which?"), **TFIDF).load()
    assert sum(map(len, get_splits(data))) == 60


def test_the_seed_shuffles_the_sides_with_the_teacher():
    table = make_preferences().assign(weak_probs=[0.8, None] * 30, weak_label=["chosen", None] * 30)
    first, second = (Preference(dataset=table, seed=seed, **TFIDF) for seed in (0, 1))
    raw = first.read()
    labels = raw.arrays["label"]
    assert 20 < labels.sum() < 40 and (labels != second.read().arrays["label"]).any()
    chosen = [raw.inputs.items[2 * row + label] for row, label in enumerate(labels)]
    assert chosen == table.chosen.tolist()
    data = first.load()
    probabilities = data.pool.teacher_probabilities[range(len(data.pool)), data.ground_truth.pool]
    np.testing.assert_allclose(probabilities, np.where(data.pool.index % 2, np.nan, 0.8), 1e-6)


def test_a_prompt_cannot_contain_a_side():
    with pytest.raises(InputError, match="both a choice and a part of the prompt"):
        Preference(dataset=make_preferences(), template="Compare with {chosen}")


def test_chats_get_their_prompt_once():
    question, answer = {"role": "user", "content": "Hi?"}, {"role": "assistant", "content": "Yes"}
    table = {"prompt": ["Hi?", [question]], "chosen": [[question, answer], "Yes"]}
    rows = Preference(dataset=table | {"rejected": [[answer], "Yes"]}).read().inputs.items
    assert {row.messages for row in rows} == {(("user", "Hi?"), ("assistant", "Yes"))}


def test_identical_choices_are_counted_and_excluded(models):
    words = np.random.default_rng(0).choice(WORDS, (2, 60, 4))
    table = pd.DataFrame({"chosen": map(" ".join, words[0]), "rejected": map(" ".join, words[1])})
    table.loc[0, "rejected"] = table.chosen[0]
    table.loc[1, "rejected"] = table.chosen[1] + " " + WORDS[0]
    data = Preference(dataset=table, strong={"name": str(models / "gpt2"), "max_length": 4}).load()
    assert sorted(np.concatenate([split.index for split in get_splits(data)])) == [*range(2, 60)]
    assert sum(note.startswith("1 of the") and "identical" in note for note in data.notes) == 2


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("label", 2, "row 0 .*not one of the row's 2 choices"),
        ("choices", ["only"], "row 0 .*has one choice"),
        ("choices", "['a' 'b']", "row 0 .*is not a list"),
    ],
)
def test_invalid_rows_are_named(column, cell, message):
    table = make_table().to_dict("list")
    table[column][0] = cell
    with pytest.raises(InputError, match=message):
        MultipleChoice(dataset=table, **TFIDF).load()


def test_sciq_shuffles_its_distinct_answers(tmp_path):
    for part in ("train", "test"):
        distractors = {"distractor1": "a", "distractor2": "b", "distractor3": "right"}
        rows = [
            {"question": f"{part} {i}", "correct_answer": "right"} | distractors for i in range(30)
        ]
        (tmp_path / f"{part}.json").write_text(json.dumps(rows))
    raw = SciQ(root=tmp_path, form="multiple_choice").read()
    labels = raw.arrays["label"]
    assert raw.choices.counts.tolist() == [3] * 60 and set(labels) == {0, 1, 2}
    assert {raw.inputs.items[3 * row + label][1] for row, label in enumerate(labels)} == {"right"}
    assert raw.inputs.items[0][0] == "Q: train 0 A:"


def test_a_saved_student_predicts_rows_with_more_choices(run_cli, tmp_path):
    make_table().to_parquet(tmp_path / "table.parquet")
    settings = ("data.path=table.parquet", "data.strong.name=tfidf", "data.n=15", "strong=ridge")
    run = run_cli("w2s", "data=multiple_choice", *settings).output_directory
    assert json.loads((run / "result.json").read_text())["accuracy"]["student"] == 1
    new = pd.DataFrame({"prompt": "new", "choices": [["good", "bad"], ["bad"] * 5 + ["good"]]})
    new.to_csv(tmp_path / "new.csv")
    run_cli("w2s-predict", f"model={run}", "input=new.csv", "output=labels.csv", "save_probs=true")
    assert pd.read_csv(tmp_path / "labels.csv").student.tolist() == [0, 5]
    assert load_student(run).predict(new).tolist() == [0, 5]

    tied = pd.DataFrame({"prompt": "new", "choices": [["good", "good"]] * 100})
    tied.to_parquet(tmp_path / "tied.parquet")
    run_cli("w2s-predict", f"model={run}", "input=tied.parquet", "output=labels.csv")
    assert 0.3 < pd.read_csv(tmp_path / "labels.csv").student.mean() < 0.7


def test_finetuning_learns_preferences_and_is_saved(models, tmp_path):
    prompts = [" ".join(WORDS[start : start + 3]) for start in range(2, 8)]
    solver = GradientDescent(optimizer="adamw", lr=1e-2, epochs=4, batch_size=4)
    learner = FineTune(Pretrained(models / "gpt2"), solver)
    learner.fit(Choices([WORDS[:2]] * 6, prompts), [0] * 6).save(tmp_path / "student.safetensors")
    scores = learner.compute_scores(Choices([WORDS[:2]] * 6, prompts))
    assert (scores[:, 0] > scores[:, 1]).all()
    swapped = load_student(tmp_path).compute_scores(Choices([WORDS[1::-1]] * 6, prompts))
    torch.testing.assert_close(swapped.flip(1), scores)


def test_a_dataset_dict_or_a_name_gives_the_splits(tmp_path):
    datasets = pytest.importorskip("datasets")
    table = make_preferences()
    parts = {"train": table[:40], "test": table[40:]}
    for name, part in parts.items():
        part.to_json(tmp_path / f"{name}.jsonl", orient="records", lines=True)
    in_memory = datasets.DatasetDict({k: datasets.Dataset.from_pandas(v) for k, v in parts.items()})
    for dataset in (in_memory, str(tmp_path)):
        data = Preference(dataset=dataset, **TFIDF).load()
        assert data.test.index.tolist() == [*range(40, 60)]
