import numpy as np
import pandas as pd
import pytest
import torch

from w2s_torch import InputError, W2SData

CLASS_INDICES = np.arange(120) % 3


def get_labels(data):
    """Return every row's label as the user's value, or None if it is unlabeled."""
    labels = {}
    parts = (
        (data.clean, data.clean_labels),
        (data.pool, data.ground_truth.pool),
        (data.test, data.ground_truth.test),
    )
    for split, class_indices in parts:
        for row, class_index in zip(split.index, class_indices.tolist(), strict=True):
            labels[row] = None if class_index < 0 else data.task.classes[class_index]
    return [labels[row] for row in sorted(labels)]


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        (np.array([7, 2, 30] * 40, dtype=">i2"), [7, 2, 30]),
        (np.array([1.0, np.nan, 0.0] * 40), [1, None, 0]),
        (torch.tensor([[1], [0], [1]] * 40, dtype=torch.bfloat16), [1, 0, 1]),
        ([True, None, False] * 40, [True, None, False]),
        (np.array([-1, 1, 1] * 40), [-1, 1, 1]),
        (["b ", float("nan"), "a"] * 40, ["b", None, "a"]),
        (np.array(["1", np.nan, "0"] * 40), ["1", None, "0"]),
        (["\u00e9", "e\u0301", "a"] * 40, ["\u00e9", "\u00e9", "a"]),
        (np.array([b"b", b"", b"a"] * 40), ["b", None, "a"]),
        (pd.Series(["b", None, "a"] * 40, range(120, 0, -1), "category"), ["b", None, "a"]),
        (pd.array([4, pd.NA, 5] * 40, dtype="Int64"), [4, None, 5]),
    ],
)
def test_labels_keep_their_values(arrays, label, expected):
    data = W2SData.from_arrays(**{**arrays, "label": label})
    assert [(value, type(value)) for value in get_labels(data)] == [
        (value, type(value)) for value in expected * 40
    ]
    assert list(data.task.classes) == sorted(set(expected) - {None})


def test_rows_stay_aligned_and_share_memory(arrays):
    data = W2SData.from_arrays(**arrays, id=[f"r{row}" for row in range(120)])
    for split in (data.clean, data.pool, data.test):
        assert (split.strong[:].numpy() == arrays["strong"][split.index]).all()
        assert (split.weak[:].numpy() == arrays["weak"][split.index]).all()
    assert np.shares_memory(data.pool.strong.source.numpy(), arrays["strong"])
    assert data.ids[5] == "r5"


def test_minus_one_among_other_classes_is_ambiguous(arrays):
    arrays["label"] = CLASS_INDICES - 1
    with pytest.raises(InputError, match=r"unlabeled=-1 .*unlabeled=none"):
        W2SData.from_arrays(**arrays)
    assert get_labels(W2SData.from_arrays(**arrays, unlabeled=-1))[:3] == [None, 0, 1]
    assert get_labels(W2SData.from_arrays(**arrays, unlabeled="none"))[:3] == [-1, 0, 1]


@pytest.mark.parametrize(
    ("name", "marker"),
    [("nan", float("nan")), ("NULL", "null"), ("none", "None"), ("<NA>", "<NA>")],
)
def test_null_like_label_requires_unlabeled_setting(arrays, name, marker):
    arrays["label"] = ["eng", name, "cmn", None] * 30
    with pytest.raises(InputError, match=r"row 1 .*ambiguous.*unlabeled=none"):
        W2SData.from_arrays(**arrays)
    as_class = W2SData.from_arrays(**arrays, unlabeled="none")
    assert get_labels(as_class)[:4] == ["eng", name, "cmn", None]
    as_missing = W2SData.from_arrays(**arrays, unlabeled=marker)
    assert get_labels(as_missing)[:4] == ["eng", None, "cmn", None]


def test_dataframe_column_names_are_recorded(arrays):
    frame = pd.DataFrame(arrays["strong"][:, :2], columns=["age", "height"])
    data = W2SData.from_arrays(**arrays | {"strong": frame})
    assert data.view["feature_names"] == ["age", "height"]
    assert "feature_names" not in W2SData.from_arrays(**arrays).view


@pytest.mark.parametrize(
    ("last_split", "is_labeled", "expected_test_rows"),
    [
        ("train", True, range(80, 100)),
        ("test", True, range(100, 120)),
        ("test", False, range(80, 100)),
    ],
)
def test_validation_rows_are_test_rows_unless_labeled_test_rows_exist(
    arrays, last_split, is_labeled, expected_test_rows
):
    split = np.repeat(["Training", "validation", last_split], [80, 20, 20])
    if not is_labeled:
        arrays["label"][100:] = ""
    data = W2SData.from_arrays(**arrays, split=split)
    assert data.test.index.tolist() == list(expected_test_rows)
    assert any("20 validation rows" in note for note in data.notes)


def test_weak_probs_columns_are_sorted_by_class_name(arrays):
    probabilities = np.tile([0.7, 0.1, 0.2], (120, 1))
    del arrays["weak"]
    data = W2SData.from_arrays(**arrays, weak_probs=probabilities, classes=["cat", "ant", "bee"])
    assert data.pool.weak is None and data.task.classes == ("ant", "bee", "cat")
    torch.testing.assert_close(data.pool.teacher_probabilities[0], torch.tensor([0.1, 0.2, 0.7]))
    assert "given teacher must not" in data.notes[-1]
    assert probabilities[0].tolist() == [0.7, 0.1, 0.2]


def test_weak_probs_vector_is_second_class_probability(arrays):
    data = W2SData.from_arrays(strong=arrays["strong"], weak_probs=np.full(120, 0.75))
    assert data.pool.teacher_probabilities[0].tolist() == [0.25, 0.75]


def test_unlabeled_rows_form_the_pool_and_null_weak_label_abstains(arrays):
    data = W2SData.from_arrays(strong=arrays["strong"], weak_label=["y", None, "x"] * 40)
    assert (len(data.clean), len(data.pool), len(data.test)) == (0, 120, 0)
    np.testing.assert_equal(
        data.pool.teacher_probabilities[:3].numpy(), [[0, 1], [np.nan, np.nan], [1, 0]]
    )


def test_a_null_weak_label_abstains_among_probabilities(arrays):
    outputs = {"weak_label": [1, None] * 60, "weak_probs": [0.75, np.nan] * 60}
    data = W2SData.from_arrays(strong=arrays["strong"], **outputs)
    np.testing.assert_equal(
        data.pool.teacher_probabilities[:2].numpy(), [[0.25, 0.75], [np.nan, np.nan]]
    )


def test_multilabel_matrix_keeps_column_order_and_unlabeled_rows(arrays):
    label = (arrays["strong"][:, :3] > 0).astype(float)
    label[:50] = np.nan
    data = W2SData.from_arrays(**{**arrays, "label": label}, classes=["z", "y", "x"])
    assert data.task.multilabel and data.task.classes == ("z", "y", "x")
    assert (data.clean_labels.numpy() == label[data.clean.index]).all()
    assert (data.ground_truth.pool[:50] == -1).all()


def test_duplicated_test_rows_are_counted(arrays):
    arrays["strong"][[100, 101, 102]] = arrays["strong"][[0, 50, 50]]
    arrays["strong"][110] = arrays["strong"][111]  # both are test rows
    data = W2SData.from_arrays(**arrays, split=np.repeat(["clean", "pool", "test"], [20, 80, 20]))
    assert data.metadata["duplicate_test_rows"] == 3 and "3 of the 20 test rows" in data.notes[0]


def test_large_bfloat16_features_pass_finite_check(arrays):
    strong = torch.full((120, 4), 3e38, dtype=torch.bfloat16)
    assert W2SData.from_arrays(**{**arrays, "strong": strong}).pool.strong.dtype == torch.bfloat16


def replace_value(values, row, value):
    values = np.array(values)
    values[row] = value
    return values


UNIFORM = np.full((120, 3), 1 / 3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"strong": replace_value(UNIFORM, (17, 2), np.nan)},
            "'strong', row 17 .* feature 2 is NaN",
        ),
        ({"weak": replace_value(UNIFORM, (5, 0), -np.inf)}, "'weak', row 5 .* infinity"),
        ({"strong": [["a", "b", "c"]] * 120}, "'strong': must be an array of numbers"),
        ({"weak": UNIFORM[:119]}, "'weak': has 119 rows, .* 120"),
        ({"label": CLASS_INDICES[:100]}, "'label': has 100 rows, .* 120"),
        ({"label": ["cat"] * 120}, "one class only, 'cat'"),
        ({"label": [None] * 120}, "no row has a label"),
        (
            {"label": replace_value(CLASS_INDICES * 1.0, 9, 0.5)},
            "row 9 .* 0.5 is not a valid class",
        ),
        ({"label": ["a", 1] * 60}, "row 1 .* contains 1, while 'label' contains 'a'"),
        ({"label": ["cat", "dog", "Cat"] * 40}, "row 2 .* look like one class"),
        ({"label": ["cat", "dog", "dog."] * 40}, "row 2 .* look like one class"),
        ({"label": ["cat", "dog", "ｄｏｇ"] * 40}, "row 2 .* look like one class"),
        ({"label": ["cat", "dog", "N/A"] * 40}, "unlabeled=N/A"),
        ({"label": np.arange(120)}, "120 different values"),
        ({"label": replace_value(np.ones((120, 2)), (4, 1), np.nan)}, "row 4 .* only 0 and 1"),
        ({"strong": None}, "'strong': is None"),
        ({"strong": torch.tensor(1.0)}, "'strong': must be an array of numbers"),
        ({"strong": "features.npy"}, "'strong': must be an array of numbers"),
        ({"strong": {}}, "'strong': must be an array of numbers"),
        ({"weak": torch.nn.Linear(2, 2)}, "'weak': must be an array of numbers"),
        ({"label": "label"}, "'label': must be an array, .*got 'label'"),
        ({"label": iter(CLASS_INDICES)}, "'label': must be an array"),
        ({"label": dict(enumerate(CLASS_INDICES))}, "'label': must be an array"),
        ({"classes": {"ant", "bee", "cat"}}, "'classes': must be an array"),
        ({"split": 0.8}, "'split': must be an array"),
        ({"group": [[1], [2, 3]] * 60}, "'group': contains lists"),
        ({"unlabeled": [-1, -2]}, "unlabeled=.* must be one label value"),
        ({"n": 0.5}, "n=0.5 must be"),
        ({"seed": "0"}, "seed=0 must be"),
        ({"weak": None}, "There is no teacher"),
        ({"weak_label": CLASS_INDICES}, "not both"),
        ({"weak": None, "weak_label": CLASS_INDICES}, "contains 0, while 'label' contains"),
        ({"weak": None, "weak_probs": replace_value(UNIFORM, 3, -2)}, "row 3 .* not a probability"),
        (
            {"weak": None, "weak_probs": replace_value(UNIFORM, 3, np.nan)},
            "row 3 .* not a probability",
        ),
        ({"weak": None, "weak_probs": replace_value(UNIFORM, 8, 0.5)}, "row 8 .* sum to 1.5"),
        ({"weak": None, "weak_probs": np.full((120, 2), 0.5)}, "has 2 columns"),
        ({"weak": None, "weak_probs": UNIFORM, "classes": ["ant", "bee"]}, "2 names for the 3"),
        (
            {"weak": None, "weak_probs": UNIFORM, "classes": ["ant", "bee", "x"]},
            "'cat' is not among",
        ),
        ({"weak": None, "weak_label": [None] * 120}, "abstains on every pool row"),
    ],
)
def test_invalid_input_error_names_array_and_row(arrays, overrides, message):
    with pytest.raises(InputError, match=message):
        W2SData.from_arrays(**{**arrays, **overrides})
