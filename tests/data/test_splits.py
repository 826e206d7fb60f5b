import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from w2s_torch import InputError, W2SData
from w2s_torch.data.error_context import ErrorContext
from w2s_torch.data.splits import SplitSizes, draw_split_indices

hypothesis_settings = settings(max_examples=60)


@hypothesis_settings
@given(
    st.integers(0, 999), st.integers(0, 20), st.integers(1, 40), st.integers(0, 20), st.booleans()
)
def test_splits_are_disjoint_and_pools_nest(seed, n, m, n_test, grouped):
    generator = np.random.default_rng(seed)
    is_labeled = generator.random(200) < 0.7
    groups = generator.integers(70, size=200) if grouped else None
    small, large = (
        draw_split_indices(
            is_labeled, SplitSizes(n, size, n_test, seed), ErrorContext(), groups=groups
        )
        for size in (m, m + 30)
    )
    assert [len(rows) for rows in small] == [n, m, n_test, 0]
    assert len(set(large.all_indices)) == len(large.all_indices)
    assert is_labeled[small.clean].all() and is_labeled[small.test].all()
    assert (small.clean == large.clean).all() and (small.test == large.test).all()
    assert set(small.pool) < set(large.pool)
    if grouped:
        clean, pool, test, _ = (set(groups[rows]) for rows in large)
        assert not (clean & pool or clean & test or pool & test)


def test_splits_do_not_depend_on_pool_labels(arrays):
    sizes = {"n": 20, "m": 50, "n_test": 30}
    full = W2SData.from_arrays(**arrays, **sizes)
    masked_labels = arrays["label"].copy()
    masked_labels[full.pool.index] = ""
    masked = W2SData.from_arrays(**{**arrays, "label": masked_labels}, **sizes)
    for name in ("clean", "pool", "test"):
        assert (getattr(full, name).index == getattr(masked, name).index).all()
    assert (masked.ground_truth.pool == -1).all()


def test_seed_determines_splits(arrays):
    first, repeated, other = (W2SData.from_arrays(**arrays, seed=s).test.index for s in (0, 0, 1))
    assert (first == repeated).all() and (first != other).any()


def test_a_few_labels_all_become_clean_or_test_rows(arrays):
    arrays["label"][24:] = ""
    data = W2SData.from_arrays(**arrays)
    assert (len(data.clean), len(data.test)) == (12, 12)
    assert data.pool.index.tolist() == list(range(24, 120))


def test_explicit_split_uses_all_rows_unless_size_is_set(arrays):
    split = np.repeat(["test", " Clean", "pool"], [30, 20, 70])
    data = W2SData.from_arrays(**arrays, split=split)
    assert data.clean.index.tolist() == list(range(30, 50))
    assert (len(data.test), len(data.pool)) == (30, 70)
    subsampled = W2SData.from_arrays(**arrays, split=split, m=9)
    assert (
        len(subsampled.pool) == 9
        and subsampled.pool.index.min() >= 50
        and len(subsampled.test) == 30
    )


def test_train_rows_are_divided_and_unlabeled_test_rows_excluded(arrays):
    arrays["label"][-4:] = ""
    data = W2SData.from_arrays(**arrays, split=np.repeat(["train", "test"], [90, 30]), n=25)
    assert sorted([*data.clean.index, *data.pool.index]) == list(range(90))
    assert data.test.index.tolist() == list(range(90, 116))
    assert "4 test rows have no label" in data.notes[0]


def test_rows_without_group_key_are_independent(arrays):
    data = W2SData.from_arrays(**arrays, group=["a"] * 2 + [None, ""] * 59, n=20, n_test=20)
    assert len(data.pool) >= 79


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"n_test": 121}, "n_test=121 asks for more rows than exist: there are 120"),
        ({"n": 100, "n_test": 30}, "n=100 .* there are 90 "),
        ({"n": 20, "n_test": 30, "m": 71}, "m=71 .* there are 70 "),
        ({"n": 90, "n_test": 30}, "no rows for the pool"),
        ({"m": 0}, "m=0 must be a whole number"),
        ({"n": 0}, "no clean rows"),
        ({"n": 1}, "one class only"),
        ({"split": ["pool"] * 7 + ["fold"] * 113}, "'split', row 7 .*'fold' is not a split"),
        ({"split": ["clean", "pool"] * 60, "group": [0] * 120}, "'group', row 1 .* with row 0"),
    ],
)
def test_infeasible_splits_raise(arrays, overrides, message):
    with pytest.raises(InputError, match=message):
        W2SData.from_arrays(**arrays, **overrides)


def test_sources_check_their_settings_without_torch():
    script = """
import sys
from w2s_torch.utils.errors import InputError
from w2s_torch.sources import builtin, file, image_folder, text
for source, settings in [
    (builtin.Digits, {"m": 5000}),
    (builtin.Mnist, {"m": 60000}),
    (builtin.Cifar10, {"strong": {"pooling": "middle"}}),
    (file.EmbeddingsFile, {}),
]:
    try:
        source(**settings)
    except InputError as error:
        print(error)
assert "torch" not in sys.modules
"""
    output_lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    keys = ["data.m=5000", "data.m=60000", "data.strong.pooling=middle", "data.path"]
    assert all(key in line for key, line in zip(keys, output_lines, strict=True))


def test_validation_rows_leave_the_other_splits_unchanged(arrays):
    default, data = (
        W2SData.from_arrays(**arrays, n=20, m=30, n_test=30, n_validation=count)
        for count in (None, 25)
    )
    assert default.validation is None and default.ground_truth.validation is None
    for name in ("clean", "pool", "test"):
        assert np.array_equal(getattr(data, name).index, getattr(default, name).index)
        assert not set(getattr(data, name).index) & set(data.validation.index)
    labels = np.array(data.task.classes)[data.ground_truth.validation]
    assert labels.tolist() == arrays["label"][data.validation.index].tolist()
    assert np.array_equal(data.validation.strong[:], arrays["strong"][data.validation.index])
    assert data.metadata["n_validation"] == 25


def test_validation_rows_come_from_those_marked_so(arrays):
    split = np.repeat(["train", "dev", "test"], [60, 30, 30])
    data = W2SData.from_arrays(**arrays, split=split, n=20, n_validation=10)
    assert set(split[data.validation.index]) == {"dev"}
    assert len(data.pool) == 60 and "other 20 validation rows are used as train" in data.notes[0]
    assert len(W2SData.from_arrays(**arrays, split=split, n_validation="all").validation) == 30
    with pytest.raises(InputError, match="n_validation=31 asks for more rows"):
        W2SData.from_arrays(**arrays, split=split, n_validation=31)
    with pytest.raises(InputError, match="no labeled row is marked validation"):
        W2SData.from_arrays(**arrays, n_validation="all")


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        (SplitSizes("half"), [45, 45, 30, 0]),
        (SplitSizes("half", m=20), [20, 20, 30, 0]),
        (SplitSizes("half", n_test=10, n_validation=9), [50, 51, 10, 9]),
    ],
)
def test_half_gives_the_clean_split_the_size_of_the_pool(sizes, expected):
    indices = draw_split_indices(np.ones(120, bool), sizes, ErrorContext())
    assert list(map(len, indices)) == expected
