"""A table gives the same rows, labels and classes in every format."""

import json
from compression import zstd

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from w2s_torch import InputError
from w2s_torch.data.io.label_writing import write_labels
from w2s_torch.data.io.reading import read_arrays
from w2s_torch.data.io.table_files import is_table_directory
from w2s_torch.data.text_layout import TextLayout
from w2s_torch.sources.file import EmbeddingsFile
from w2s_torch.sources.text import TextFile

ROW_COUNT = 96


@pytest.fixture
def frame():
    values = np.random.default_rng(0).integers(-40, 40, size=(ROW_COUNT, 5)) / 8
    columns = {"strong": values[:, :3].tolist(), "weak": values[:, 3:].tolist()}
    return pd.DataFrame(columns | {"label": ["owl", "elk", "yak"] * 32})


def gather_rows(data, clean, pool, test):
    """Concatenate one array of each split, in the input's row order."""
    indices = np.concatenate([data.clean.index, data.pool.index, data.test.index])
    return np.concatenate([clean, pool, test])[np.argsort(indices)]


def get_features(data):
    return gather_rows(
        data, data.clean.strong[:], data.pool.strong[:], data.test.strong[:]
    ).tolist()


def get_labels(data):
    indices = gather_rows(
        data, data.clean_labels, data.ground_truth.pool, data.ground_truth.test
    ).tolist()
    if data.task.multilabel:
        return [None if row[0] < 0 else row for row in indices]
    return [None if index < 0 else data.task.classes[index] for index in indices]


def get_teacher_labels(data):
    probabilities = gather_rows(
        data,
        data.clean.teacher_probabilities,
        data.pool.teacher_probabilities,
        data.test.teacher_probabilities,
    )
    return [data.task.classes[index] for index in probabilities.argmax(1)]


def load_frame(frame, path, **settings):
    writers = {".csv": frame.to_csv, ".parquet": frame.to_parquet, ".json": frame.to_json}
    writers[path.suffix](path)
    return EmbeddingsFile(path=path, **settings).load()


def write_workbook(frame, path):
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"note": ["exported"]}).to_excel(writer, sheet_name="About")
        frame.to_excel(writer, sheet_name="Rows", startrow=2, startcol=1, index=False)


def write_shards(frame, path):
    path.mkdir()
    (path / "_SUCCESS").touch()
    for index in range(12):  # part-10 sorts before part-2 as a string
        frame[8 * index : 8 * index + 8].to_parquet(path / f"part-{index}.parquet")


def write_string_views(frame, path):
    table = pa.table(frame)
    table = table.set_column(2, "label", table["label"].cast(pa.string_view()))
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


WRITERS = {
    **dict.fromkeys(("t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.csv.zip", "csv"), pd.DataFrame.to_csv),
    **dict.fromkeys(("parquet", "t[1]*.parquet"), pd.DataFrame.to_parquet),
    **{
        f"{orient}.json": lambda frame, path, orient=orient: frame.to_json(path, orient=orient)
        for orient in ("records", "columns", "split", "table")
    },
    "lines.json.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "lists.json": lambda frame, path: path.write_text(json.dumps(frame.to_dict("list"), indent=1)),
    "t.csv.zst": lambda frame, path: path.write_bytes(zstd.compress(frame.to_csv().encode())),
    "t.feather": pd.DataFrame.to_feather,
    "t.arrow": write_string_views,
    "t.xlsx": write_workbook,
    "shards": write_shards,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_table_format_gives_the_same_rows(frame, tmp_path, name):
    WRITERS[name](frame, tmp_path / name)
    data = EmbeddingsFile(path=tmp_path / name).load()
    assert get_features(data) == frame.strong.tolist()
    assert get_labels(data) == frame.label.tolist()


@pytest.mark.parametrize(
    "format_cell",
    [
        lambda row: str(list(np.float32(row))),
        lambda row: repr(np.float32(row)),
        lambda row: str(tuple(row)),
        lambda row: "{" + ",".join(map(str, row)) + "}",
    ],
)
def test_printed_lists_are_features(frame, tmp_path, format_cell):
    data = load_frame(frame.assign(strong=frame.strong.map(format_cell)), tmp_path / "t.csv")
    assert get_features(data) == frame.strong.tolist()


def test_an_abbreviated_array_is_rejected(frame, tmp_path):
    with pytest.raises(InputError, match="abbreviated"):
        load_frame(frame.assign(strong=str(np.zeros(2000))), tmp_path / "t.csv")


def test_savetxt_header_and_exponents_are_read(frame, tmp_path):
    labels = [3, 10, 120] * 32
    values = np.column_stack([frame.strong.tolist(), frame.weak.tolist(), labels])
    header = "strong_0,strong_1,strong_2,weak_0,weak_1,label"
    np.savetxt(tmp_path / "t.csv", values, delimiter=",", header=header)
    data = EmbeddingsFile(path=tmp_path / "t.csv").load()
    assert get_features(data) == frame.strong.tolist() and get_labels(data) == labels


def test_listed_columns_are_recorded_as_feature_names(frame, tmp_path):
    frame = frame.assign(Age=range(ROW_COUNT), height=2.5)
    data = load_frame(frame, tmp_path / "t.csv", columns={"strong": ["height", "age"]})
    assert data.view["feature_names"] == ["height", "Age"] and get_features(data)[7] == [2.5, 7]


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".json"])
@pytest.mark.parametrize(("first_label", "first_column"), [(0, 0), (1, 0), (1, 1)])
def test_numbered_probabilities_follow_numeric_order(
    frame, tmp_path, suffix, first_label, first_column
):
    indices = np.arange(ROW_COUNT) % 12
    frame = frame[["strong"]].assign(label=(indices + first_label).astype(str))
    frame[[f"weak_probs_{first_column + index}" for index in range(12)]] = np.eye(12)[indices]
    data = load_frame(frame, tmp_path / f"t{suffix}")
    assert get_teacher_labels(data) == get_labels(data)


def test_numbered_probabilities_keep_a_class_that_no_row_has(frame, tmp_path):
    frame = frame[["strong"]].assign(label=[1, 2] * 48)
    frame[["weak_probs_1", "weak_probs_2", "weak_probs_3"]] = np.eye(3)[frame.label - 1]
    data = load_frame(frame, tmp_path / "t.csv")
    assert data.task.classes == (1, 2, 3) and get_teacher_labels(data) == get_labels(data)


def test_a_single_probability_column_belongs_to_the_class_in_its_name(frame, tmp_path):
    frame = frame[["strong"]].assign(label=["elk", "owl"] * 48, weak_probs_elk=[0.9, 0.2] * 48)
    assert get_teacher_labels(load_frame(frame, tmp_path / "t.csv")) == frame.label.tolist()


def test_unnamed_probabilities_of_digit_strings_are_ambiguous(frame, tmp_path):
    frame = frame[["strong"]].assign(label=["2", "10"] * 48, weak_probs=[[0.5, 0.5]] * ROW_COUNT)
    with pytest.raises(InputError, match="sort differently"):
        load_frame(frame, tmp_path / "t.parquet")


@pytest.mark.parametrize(
    "convert",
    [
        list,
        tuple,
        np.array,
        np.float32,
        lambda row: list(np.int64(row)),
        lambda row: list(np.bool(row)),
    ],
)
def test_label_lists_in_csv_are_multilabel(frame, tmp_path, convert):
    labels = [[0, 1, 1], None, [1, 0, 0], [0, 0, 0]] * 24
    frame["label"] = [row and str(convert(row)) for row in labels]
    data = load_frame(frame.assign(classes="['x', 'a b', 'c']"), tmp_path / "t.csv")
    assert get_labels(data) == labels and data.task.classes == ("x", "a b", "c")


@pytest.mark.parametrize("names", [["(0, 5]", "(5, 9]"], ["[ham]", "[spam]"], ["[0-5]", "[6-9]"]])
def test_bracketed_class_names_stay_classes(frame, tmp_path, names):
    assert get_labels(load_frame(frame.assign(label=names * 48), tmp_path / "t.csv")) == names * 48


@pytest.mark.parametrize(
    ("cell", "unlabeled", "expected"),
    [
        ("none", "none", ["1", "2", "none"]),
        ("null", "none", ["1", "2", "null"]),
        ("NA", "none", ["1", "2", "NA"]),
        ("nan", "none", [1, 2, None]),
        ("NULL", "null", [1, 2, None]),
        ("?", "?", [1, 2, None]),
    ],
)
def test_missing_markers_among_csv_integers(frame, tmp_path, cell, unlabeled, expected):
    frame = frame[["strong"]].assign(label=["1", "2", cell] * 32, weak_label=[1, 2] * 48)
    data = load_frame(frame, tmp_path / "t.csv", unlabeled=unlabeled)
    assert get_labels(data) == expected * 32 and get_teacher_labels(data) == expected[:2] * 48


def test_none_among_csv_integers_is_ambiguous(frame, tmp_path):
    with pytest.raises(InputError, match=r"data\.unlabeled=None .* data\.unlabeled=none"):
        load_frame(frame.assign(label=["1", "2", "none"] * 32), tmp_path / "t.csv")


@pytest.mark.parametrize("cell", ["4.5", "-12.25", "3,5", "1.5e+00", "1e-05"])
def test_real_valued_csv_labels_are_rejected(frame, tmp_path, cell):
    with pytest.raises(InputError, match=r"row 2 .*integers"):
        load_frame(frame.assign(label=["1.0", "2.0", cell] * 32), tmp_path / "t.csv")


def test_decimal_codes_are_classes_when_listed(frame, tmp_path):
    frame = frame.assign(label=["1.1", "1.10"] * 48, classes="['1.1', '1.10']")
    assert get_labels(load_frame(frame, tmp_path / "t.csv")) == frame.label.tolist()


@pytest.mark.parametrize(
    "index", [range(500, 500 + 2 * ROW_COUNT, 2), list(range(ROW_COUNT, 0, -1))]
)
def test_a_pandas_index_named_id_is_the_identifier(frame, tmp_path, index):
    data = load_frame(frame.set_axis(pd.Index(index, name="id")), tmp_path / "t.parquet")
    assert data.ids.tolist() == list(index)


def test_saved_dataset_keeps_splits_and_class_names(frame, tmp_path):
    datasets = pytest.importorskip("datasets")
    names, indices = ["yak", "none", "elk"], np.arange(ROW_COUNT) % 3
    columns = {
        "strong": frame.strong.tolist(),
        "weak_probs": np.eye(3)[indices],
        "weak_label": indices,
    }
    dataset = datasets.Dataset.from_dict(columns | {"label": [*indices[:80], *[-1] * 16]})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=names))
    rows = {"train": range(60), "validation": range(60, 80), "test": range(80, 96)}
    splits = datasets.DatasetDict({name: dataset.select(rows[name]) for name in rows})
    splits.save_to_disk(tmp_path / "saved")
    data = EmbeddingsFile(path=tmp_path / "saved").load()
    assert data.test.strong[:].tolist() == frame.strong[60:80].tolist()
    assert get_labels(data) == get_teacher_labels(data) == [names[i] for i in indices[:80]]

    dataset.remove_columns(["weak_probs", "weak_label"]).add_column(
        "weak", frame.weak.tolist()
    ).to_parquet(tmp_path / "t.parquet")
    for unlabeled in (1, "None"):
        data = EmbeddingsFile(path=tmp_path / "t.parquet", unlabeled=unlabeled).load()
        assert get_labels(data)[:3] == ["yak", None, "elk"]


def test_hive_partitions_are_columns(frame, tmp_path):
    frame.assign(id=range(ROW_COUNT)).to_parquet(tmp_path / "t", partition_cols=["label"])
    data = EmbeddingsFile(path=tmp_path / "t").load()
    assert get_labels(data) == frame.label[data.ids].tolist()


def test_a_shard_directory_holds_one_table(frame, tmp_path):
    write_shards(frame, tmp_path / "t")
    source = EmbeddingsFile(path=tmp_path / "t")
    fingerprint = source.compute_fingerprint()
    assert is_table_directory(tmp_path / "t")
    frame[["label"]].to_parquet(tmp_path / "t" / "other.parquet")
    assert source.compute_fingerprint() != fingerprint
    with pytest.raises(InputError, match="different columns"):
        source.load()
    (tmp_path / "t" / "photo.png").touch()
    assert not is_table_directory(tmp_path / "t")


def test_two_worksheets_with_tables_are_rejected(frame, tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as writer:
        for name in ("train", "test"):
            frame[:2].to_excel(writer, sheet_name=name)
    with pytest.raises(InputError, match="worksheets 'train', 'test'"):
        EmbeddingsFile(path=tmp_path / "t.xlsx").load()


@pytest.mark.parametrize("setting", [{"header": ["text"]}, {"encoding": "cp1252"}])
def test_text_settings_are_rejected_for_parquet(tmp_path, setting):
    pq.write_table(pa.table({"text": ["fine"]}), tmp_path / "t.parquet")
    with pytest.raises(InputError, match=f"data.{next(iter(setting))} applies only"):
        TextFile(path=tmp_path / "t.parquet", **setting).read()


def test_image_cells_are_bytes_or_paths(tmp_path):
    (tmp_path / "a.png").touch()
    cells = [{"bytes": b"PNG", "path": "absent.png"}, {"bytes": None, "path": "a.png"}]
    pq.write_table(pa.table({"image": cells, "raw": [b"1", None]}), tmp_path / "t.parquet")
    contents = read_arrays(tmp_path / "t.parquet", {"file": "image"})
    assert contents.get_files(tmp_path) == [b"PNG", tmp_path / "a.png"]
    with pytest.raises(InputError, match=r"row 1 .*neither a path nor image bytes"):
        read_arrays(tmp_path / "t.parquet", {"file": "raw"}).get_files(tmp_path)


@pytest.mark.parametrize("columns", [["text"], ["text", "note"]])
@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_kept_empty_rows_are_numbered_as_in_pandas(tmp_path, columns, delimiter):
    path = tmp_path / ("t.csv" if delimiter == "," else "t.tsv")
    frame = pd.DataFrame(
        {"text": ["a", "", "text", 'b "c"', ""], "note": ["x", "", "note", "", ""]}
    )
    path.write_text(frame[columns].to_csv(index=False, sep=delimiter).replace("\n", "\n\n", 2))
    expected = pd.read_csv(path, sep=delimiter).text.fillna("").tolist()
    assert (
        TextLayout().read_rows(read_arrays(path, {"text": "text"}, keep_empty_rows=True))
        == expected
    )
    assert "" not in TextLayout().read_rows(read_arrays(path, {"text": "text"}))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("t.tsv", 'text\tlabel\n"so\t1\nfine\t0\t\nbad"\t0\n', ['"so', "fine", 'bad"']),
        ("t.tsv", 'label\ttext\n1\t"so\n0\t"x ""y"""\t\t\n0\tbad"\n', ['"so', 'x "y"', 'bad"']),
        ("t.tsv", 'text\tlabel\n"a\tb"\t\nfine\t0\n', ["a\tb", "fine"]),
        ("t.tsv", 'text\tlabel\n"two\nlines"\t1\n', ["two\nlines"]),
        ("t.csv", 'label, text\n1, "a, b"\n0, 5" disk\n', ["a, b", '5" disk']),
        ("t.csv", "Title\n\ntext|label\na|1\n|\n \ntext|label\nb|0||\n", ["a", "b"]),
        ("t.csv", f"text,label\n{'a' * 2**21},1\n", ["a" * 2**21]),
    ],
    ids=["trailing-tab", "last-column", "tab", "newline", "padding", "filler-rows", "long-text"],
)
def test_delimited_rows_stay_separate(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert TextFile(path=tmp_path / name).read().inputs.items == expected


@pytest.mark.parametrize(
    ("last_row", "is_dropped"),
    [
        ("Total;;", True),
        ("Grand Total:;7,01;", True),  # the sum of unrounded values
        ("TOTAL;;2", True),
        ("Total;9;1", False),  # an ordinary row with that id
        ("d;7;", False),
    ],
)
def test_total_row_is_dropped(tmp_path, last_row, is_dropped):
    (path := tmp_path / "t.csv").write_text(
        f"id;x;label\na;1,5;1\nb;2,5;0\nc;3;1\n{last_row}\n;;\n"
    )
    arrays = read_arrays(path, {"id": "id", "strong": ["x"], "label": "label"}).arrays
    assert len(arrays["strong"]) == 4 - is_dropped


@pytest.mark.parametrize("last_cell", [[0.25], [float("nan")], [None], None])
def test_csv_list_cells_are_json(tmp_path, last_cell):
    table = pa.table({"row": [0, None], "label": ["=1", "a"], "probs": [[0.1, 1e-9], last_cell]})
    assert write_labels(tmp_path / "t.csv", table) == 1
    expected = "" if last_cell is None else f'"[{0.25 if last_cell == [0.25] else "null"}]"'
    lines = (tmp_path / "t.csv").read_text().splitlines()
    assert lines == ["row,label,probs", '0,"\'=1","[0.1, 1e-09]"', f',"a",{expected}']
