import csv
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from w2s_torch import InputError, W2SData
from w2s_torch.data.io.embedding_writing import write_embeddings
from w2s_torch.data.rows import Rows
from w2s_torch.sources.file import EmbeddingsFile
from w2s_torch.sources.text import TextFile

hypothesis_settings = settings(
    max_examples=50,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def make_wide_frame(arrays):
    columns = {
        f"{name}_{i}": v for name in ("strong", "weak") for i, v in enumerate(arrays[name].T)
    }
    return pd.DataFrame({**dict(sorted(columns.items())), "label": arrays["label"]})  # 10 before 2


def make_list_frame(arrays):
    return pd.DataFrame({name: values.tolist() for name, values in arrays.items()})


def make_tensors(arrays):
    return {name: torch.from_numpy(arrays[name]) for name in ("strong", "weak")}


def write_npy_directory(arrays, path):
    path.mkdir()
    for name, values in arrays.items():
        np.save(path / f"{name}.npy", np.asfortranarray(values))


WRITERS = {
    "e.npz": lambda arrays, path: np.savez(path, **arrays, unused=np.array([{}])),
    "packed.npz": lambda arrays, path: np.savez_compressed(path, **arrays),
    "e.pt": lambda arrays, path: torch.save(
        {**make_tensors(arrays), "label": arrays["label"].tolist()}, path
    ),
    "e.safetensors": lambda arrays, path: save_file(
        make_tensors(arrays), path, {"label": json.dumps(arrays["label"].tolist())}
    ),
    "directory": write_npy_directory,
    "lists.parquet": lambda arrays, path: (
        make_list_frame(arrays).astype({"label": "category"}).to_parquet(path)
    ),
    "wide.parquet": lambda arrays, path: make_wide_frame(arrays).to_parquet(path),
    "lists.jsonl": lambda arrays, path: make_list_frame(arrays).to_json(
        path, orient="records", lines=True
    ),
    "lists.csv": lambda arrays, path: make_list_frame(arrays).to_csv(path),
    "arrays.csv": lambda arrays, path: pd.DataFrame({k: list(v) for k, v in arrays.items()}).to_csv(
        path
    ),
    "wide.csv": lambda arrays, path: make_wide_frame(arrays).to_csv(path),
    "excel.CSV": lambda arrays, path: (
        make_wide_frame(arrays)
        .rename(columns=str.title)
        .to_csv(path, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n")
    ),
}


def assert_data_equal(data, expected):
    assert data.task == expected.task and data.clean_labels.equal(expected.clean_labels)
    assert data.ground_truth.pool.equal(expected.ground_truth.pool)
    for view in ("strong", "weak"):
        actual_rows, expected_rows = (
            getattr(dataset.pool, view)[:].float() for dataset in (data, expected)
        )
        torch.testing.assert_close(actual_rows, expected_rows)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_matches_from_arrays(arrays, tmp_path, name):
    arrays["label"][::9] = ""
    WRITERS[name](arrays, tmp_path / name)
    assert_data_equal(EmbeddingsFile(path=tmp_path / name).load(), W2SData.from_arrays(**arrays))


@pytest.mark.parametrize("name", ["e.npz", "e.parquet", "e.pt", "e.safetensors", "e"])
@pytest.mark.parametrize("values", [["é", None, "b"], [3, None, 1]])
def test_write_embeddings_round_trip(arrays, tmp_path, name, values):
    arrays |= {"label": np.array(values * 40), "classes": np.array(values[::2])}
    write_embeddings(tmp_path / name, {**arrays, "strong": Rows(arrays["strong"])}, {"kind": "x"})
    data = EmbeddingsFile(path=tmp_path / name).load()
    assert_data_equal(data, W2SData.from_arrays(**arrays))
    assert data.view["kind"] == "x" and not list(tmp_path.glob(".partial*"))


@pytest.mark.parametrize("name", [name for name in WRITERS if name not in ("arrays.csv",)])
def test_truncated_file_error_names_the_file(arrays, tmp_path, name):
    WRITERS[name](arrays, tmp_path / name)
    file = tmp_path / name / "strong.npy" if name == "directory" else tmp_path / name
    content = file.read_bytes()
    for size in (0, 5, len(content) // 2, len(content) - 40):
        file.write_bytes(content[:size])
        with pytest.raises(InputError, match=name):
            EmbeddingsFile(path=tmp_path / name).load()


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("name", ["e.npz", "e.pt", "directory", "renamed.npz"])
def test_pickles_are_rejected_without_unpickling(arrays, tmp_path, name):
    arrays["label"] = np.array([TouchOnUnpickle(tmp_path / "unpickled")] * 120)
    WRITERS.get(name, lambda arrays, path: path.write_bytes(pickle.dumps(arrays)))(
        arrays, tmp_path / name
    )
    with pytest.raises(InputError, match=f"{name}.*pickle"):
        EmbeddingsFile(path=tmp_path / name).load()
    assert not (tmp_path / "unpickled").exists()


def test_npy_directory_stays_memory_mapped(arrays, tmp_path):
    write_npy_directory(arrays, tmp_path / "e")
    pool = EmbeddingsFile(path=tmp_path / "e").load().pool
    np.load(tmp_path / "e" / "strong.npy", mmap_mode="r+")[:] = 7
    assert (pool.strong[:] == 7).all()


def test_errors_use_remapped_column_names(arrays, tmp_path):
    arrays["strong"][33, 1] = np.nan
    np.savez(tmp_path / "e.npz", big=arrays["strong"], weak=arrays["weak"], y=arrays["label"])
    for columns, message in [
        ({}, r"no 'strong' among 'big', 'weak', 'y'. Set data.columns.strong"),
        ({"strong": "big"}, "Set data.columns.label"),
        ({"strong": "big", "label": "y", "group": "user"}, "no 'user'"),
        ({"strong": "big", "label": "y"}, r"e.npz, 'big', row 33"),
    ]:
        with pytest.raises(InputError, match=message):
            EmbeddingsFile(path=tmp_path / "e.npz", columns=columns).load()


def test_weak_probs_column_suffixes_are_class_names(arrays, tmp_path):
    table = make_wide_frame(arrays).drop(columns=["weak_0", "weak_1"])
    table[["weak_probs_cat", "weak_probs_ant", "weak_probs_bee"]] = [0.5, 0.125, 0.375]
    table.to_csv(tmp_path / "e.csv")
    probabilities = EmbeddingsFile(path=tmp_path / "e.csv").load().pool.teacher_probabilities
    assert probabilities[0].tolist() == [0.125, 0.375, 0.5]


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["1", "NA", "10.0", "2"], (1, 2, 10)),
        (["TRUE", "", "false", "True"], (False, True)),
        (["+1", "-1", "1", ""], (-1, 1)),
        (["007", "7", "", "7"], ("007", "7")),
    ],
)
def test_csv_label_types_are_inferred(arrays, tmp_path, cells, classes):
    make_wide_frame({**arrays, "label": cells * 30}).to_csv(tmp_path / "e.csv")
    assert repr(EmbeddingsFile(path=tmp_path / "e.csv").load().task.classes) == repr(classes)


@pytest.mark.parametrize(
    ("cell", "message"),
    [("", "'strong', row 6 .* NaN or missing"), ("1,234", "'strong_3', row 6 .*'1,234' is not")],
)
def test_invalid_cell_error_names_column_and_row(arrays, tmp_path, cell, message):
    table = make_wide_frame(arrays).astype(str)
    table.loc[6, "strong_3"] = cell
    table.to_csv(tmp_path / "e.csv")
    with pytest.raises(InputError, match=message):
        EmbeddingsFile(path=tmp_path / "e.csv").load()


def test_newer_format_version_is_rejected(arrays, tmp_path):
    np.savez(tmp_path / "e.npz", **arrays, w2s_torch='{"format": 999}')
    with pytest.raises(InputError, match=r"format 999.*Upgrade"):
        EmbeddingsFile(path=tmp_path / "e.npz").load()


def test_fingerprint_depends_on_content(arrays, tmp_path):
    fingerprints = []
    for offset in (0, 0, 1):
        make_wide_frame({**arrays, "weak": arrays["weak"] + offset}).to_csv(tmp_path / "e.csv")
        fingerprints.append(EmbeddingsFile(path=tmp_path / "e.csv").compute_fingerprint())
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


@hypothesis_settings
@given(
    st.lists(st.text("ab ,;|\t\"'\n#=é😀", max_size=12), min_size=1, max_size=8),
    st.sampled_from([(".csv", ","), (".csv", ";"), (".tsv", "\t")]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "Exported reviews\n\n", "sep=;\n"]),
)
def test_delimited_text_round_trip(tmp_path, texts, dialect, quoting, title):
    path, texts = tmp_path / f"t{dialect[0]}", ["first", *texts]
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(title)
        writer = csv.writer(file, delimiter=dialect[1], quoting=quoting)
        writer.writerows([("Label", "Text"), *enumerate(texts), ()])
    raw = TextFile(path=path).read()
    assert raw.inputs.items == [text.strip() for text in texts]
    assert raw.arrays["label"].tolist() == [str(row) for row in range(len(texts))]


def test_unbalanced_quote_in_tsv_does_not_merge_rows(tmp_path):
    (tmp_path / "t.tsv").write_text('"so good\t1\nNA\t0\nhe said bad"\t0\n')
    raw = TextFile(path=tmp_path / "t.tsv", header=["text", "label"]).read()
    assert raw.inputs.items == ['"so good', "NA", 'he said bad"']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.tsv", b"a fine film\t1\n", "data.header="),
        ("t.csv", b"sentence,label\nfine,1\n", "Set data.columns.text"),
        ("t.csv", b"text,label\nfine,1\nwell, fine,1\n", "line 3: 3 cells under 2 columns"),
        ("t.csv", b'text,label\nfine,1\n"cut,1\nmore,0\n', "line 3: a quote"),
        ("t.csv", b"text,label,label\nfine,1,0\n", "two columns"),
        ("t.csv", "text,label\ncafé,1\n".encode("cp1252"), "data.encoding=cp1252"),
        ("t.csv", b"text,label\n", "no rows"),
        ("t.jsonl", b'{"text": "fine"}\n{"text": "cu', "line 2"),
        ("t.jsonl", b'{"text": "fine"}\n{"text": 5}\n', "row 1 .* not a string"),
        ("t.xlsx", b"PK", "not a .xlsx file"),
        ("t.h5", b"\x89HDF\r\n\x1a\n\0\0", "unknown format"),
        ("t.csv.gz", b"text,label\n", "not a .gz file"),
        ("t.csv", b'text,label\n"two\nlines",1\n\nshort\n', "line 5: 1 cells under 2 columns"),
        ("t.csv", b'label,text\n1,fine\n0,"cut\n1,more\n', "line 3: a quote"),
        ("t.csv", b'text,label\n"so" good,1\n', "line 2: a quote"),
        ("t.txt", b'text\n"so good\nfine\nbad"\n', "one text or several"),
        ("t.json", b'[{"text": "fine"},\n{"text": "cu', "line 2: invalid JSON"),
        ("t.json", b'["fine"]', "must be an object"),
    ],
)
def test_invalid_text_file_raises(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        TextFile(path=tmp_path / name).read()
