"""Pairs, templates, chats, Hugging Face datasets and SciQ as `data=` inputs."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

from w2s_torch import InputError
from w2s_torch.sources.sciq import SciQ
from w2s_torch.sources.text import TextFile

PAIR = {"text": ["question", "answer"]}
MESSAGES = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": 'Is "it" so?'}]
TABLE = {
    "question": ["Why {not}?", "How, then?"],
    "answer": ["so", None],
    "year": [1999, 2001],
    "label": [0, 1],
}
WRITERS = {
    ".csv": lambda frame, path: frame.to_csv(path, index=False),
    ".xlsx": lambda frame, path: frame.to_excel(path, index=False),
    ".jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    ".parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.fixture(params=[*WRITERS, "Dataset", "DataFrame"])
def read_rows(request, tmp_path):
    def read_rows(columns_by_name, **settings):
        frame = pd.DataFrame(columns_by_name)
        if request.param == "DataFrame":
            settings["dataset"] = frame
        elif request.param == "Dataset":
            settings["dataset"] = pytest.importorskip("datasets").Dataset.from_dict(columns_by_name)
        else:
            settings["path"] = tmp_path / f"table{request.param}"
            WRITERS[request.param](frame, settings["path"])
        return TextFile(**settings).read().inputs.items

    return read_rows


def test_pairs_and_templates_are_equal_in_every_format(read_rows):
    assert read_rows(TABLE, columns=PAIR) == [("Why {not}?", "so"), ("How, then?", "")]
    assert read_rows(TABLE, template="{{{year}}} {question} A: {answer}") == [
        "{1999} Why {not}? A: so",
        "{2001} How, then? A: ",
    ]
    assert read_rows(TABLE, template=["Q: {question}", "{year}"])[0] == ("Q: Why {not}?", "1999")


def test_chats_are_equal_in_every_format(read_rows):
    table = TABLE | {"question": [MESSAGES, MESSAGES[1:]], "answer": ["yes", "no"]}
    system, user = ("system", "Be brief"), ("user", 'Is "it" so?')
    chats = read_rows(table, columns={"text": "question"})
    assert [chat.messages for chat in chats] == [(system, user), (user,)]
    assert read_rows(table, columns=PAIR)[1].messages == (user, ("assistant", "no"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"template": "{question} {Label}"}, "'Label' is both the label and a part"),
        ({"template": "{question} {reply}"}, "there is no 'reply' among"),
        ({"template": "{question.upper}"}, "there is no 'question.upper' among"),
        ({"template": "{question:>9}"}, "is malformed"),
        ({"template": "{question"}, "is malformed"),
        ({"template": "question"}, "names no column"),
        ({"template": "Q: {chat}"}, "row 0 .* cannot be combined with other text"),
        ({"template": "{year}", "columns": PAIR}, "data.columns.text=.* has no effect"),
        ({"columns": {"text": ["question", "answer", "year"]}}, "one string, or two"),
        ({"columns": PAIR, "subset": "mrpc"}, "data.subset=mrpc has no effect"),
        ({"columns": PAIR, "path": "a.csv"}, "data.path=a.csv has no effect"),
    ],
)
def test_invalid_layout_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        TextFile(dataset=TABLE | {"chat": [MESSAGES] * 2}, **settings).read()


def test_dataset_dict_gives_splits_and_class_names(reviews, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    dataset = datasets.Dataset.from_dict({"text": reviews[0], "label": reviews[1]})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["pos", "neg"])).shuffle(0)
    parts = {"train": range(50), "validation": range(50, 60), "test": range(60, 80)}
    dataset_dict = datasets.DatasetDict({key: dataset.select(rows) for key, rows in parts.items()})
    for key, part in dataset_dict.items():
        part.to_parquet(tmp_path / "repository" / f"{key}.parquet")
    fingerprints = set()
    for value in (dataset_dict, str(tmp_path / "repository")):
        source = TextFile(dataset=value, n=20, n_validation="all", strong="tfidf")
        data = source.load()
        assert data.raw_inputs == list(dataset["text"])
        assert list(data.test.index) == list(parts["test"])
        assert list(data.validation.index) == list(parts["validation"])
        labels = [data.task.classes[index] for index in data.ground_truth.test]
        assert labels == [("pos", "neg")[index] for index in dataset_dict["test"]["label"]]
        fingerprints.add(source.compute_fingerprint())
    assert len(fingerprints) == 1
    assert TextFile(dataset=dataset, strong="tfidf").compute_fingerprint() not in fingerprints


def make_sciq_records(questions):
    return [
        {"question": f"question {number}?", "correct_answer": "right", "support": ""}
        | {"distractor1": "wrong", "distractor2": "Right", "distractor3": "false"}
        for number in questions
    ]


@pytest.fixture
def sciq_parts(tmp_path):
    questions = {"train": [*range(100), *range(100), 200, 300], "test": range(200, 240)}
    parts = {key: make_sciq_records(numbers) for key, numbers in questions.items()}
    parts["valid"] = make_sciq_records(range(300, 310))
    (tmp_path / "train.json.gz").write_bytes(gzip.compress(json.dumps(parts["train"]).encode()))
    for key in ("test", "valid"):
        (tmp_path / f"{key}.json").write_text(json.dumps(parts[key]))
    return parts


def test_sciq_rows_are_labeled_by_their_answer(tmp_path, sciq_parts):
    raw = SciQ(root=tmp_path).read()
    answers = np.array([text.partition("? A: ")[2] for text in raw.inputs.items])
    assert raw.inputs.items[0].startswith("Q: question 0? A: ")
    assert set(answers) == {"right", "wrong", "false"}
    assert np.array_equal(raw.arrays["label"], answers == "right")
    assert 0.4 < raw.arrays["label"].mean() < 0.6
    assert SciQ(root=tmp_path, seed=1).read().inputs.items != raw.inputs.items
    datasets = pytest.importorskip("datasets")
    dataset = {key: datasets.Dataset.from_list(part) for key, part in sciq_parts.items()}
    assert SciQ(dataset=dataset).read().inputs.items == raw.inputs.items


def test_sciq_question_is_in_one_split(tmp_path, sciq_parts):
    data = SciQ(root=tmp_path, n=101, n_validation="all", strong="tfidf").load()
    clean, pool, test, validation = (
        {int(data.raw_inputs[row].split()[2][:-1]) for row in split.index}
        for split in (data.clean, data.pool, data.test, data.validation)
    )
    assert (test, validation) == (set(range(200, 240)), set(range(300, 310)))
    assert not clean & pool and clean | pool == set(range(100))
    assert "2 rows repeat a held-out question" in data.notes[0]
