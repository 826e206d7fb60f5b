"""Assign rows to the clean, pool and test splits, using only NumPy and no label values.

The rows are permuted once by the seed. The test rows and then the clean rows are taken from the
start of the permutation, and the pool from its end. The test and clean rows therefore do not depend
on m, and a smaller pool is a subset of a larger one. Validation rows follow the clean rows, unless
the input marks them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from w2s_torch.data.error_context import ErrorContext
from w2s_torch.utils.errors import check_count

SPLITS = ("clean", "pool", "test", "train", "validation")
"""The canonical split names. The seed divides `train` rows between clean and pool."""
CLEAN, POOL, TEST, TRAIN, VALIDATION = range(5)
SPLIT_NAMES = {
    **{name: index for index, name in enumerate(SPLITS)},
    **dict.fromkeys(("unlabeled", "unlabelled", "unsupervised"), POOL),
    **dict.fromkeys(("valid", "val", "dev", "eval"), VALIDATION),
    "training": TRAIN,
    "testing": TEST,
}
"""Every accepted split name."""
_MAX_DEFAULT_TEST_ROWS = 10_000


@dataclass(frozen=True)
class SplitSizes:
    """The requested split sizes. None selects a default that depends on the data.

    Attributes:
        n: The number of clean rows, or "half" to make the clean split as large as the pool.
        m: The number of pool rows.
        n_test: The number of test rows.
        seed: The seed of the permutation that assigns rows to splits.
        n_validation: The number of validation rows, or "all" for every labeled row that the input
            marks so. None holds out no row.
    """

    n: int | str | None = None
    m: int | None = None
    n_test: int | None = None
    seed: int = 0
    n_validation: int | str | None = None

    def validate(self, origin: ErrorContext) -> None:
        """Validate the sizes and the seed, independently of any data.

        Args:
            origin: The context for error messages.

        Raises:
            InputError: If a value is not an integer or is negative, or `m` is 0.
        """
        check_count("seed", self.seed, 0)
        for name, minimum in (("n", 0), ("m", 1), ("n_test", 0)):
            if (size := getattr(self, name)) is not None and (name, size) != ("n", "half"):
                check_count(origin.format_key(name), size, minimum)
        if self.n_validation not in (None, "all"):
            check_count(origin.format_key("n_validation"), self.n_validation, 0)


class SplitIndices(NamedTuple):
    """The input row indices of each split, in ascending order.

    Attributes:
        clean: [n] row indices.
        pool: [m] row indices.
        test: [n_test] row indices.
        validation: [n_validation] row indices, empty by default.
    """

    clean: NDArray
    pool: NDArray
    test: NDArray
    validation: NDArray

    @property
    def all_indices(self) -> NDArray:
        """The clean, pool, test and validation indices, concatenated in that order."""
        return np.concatenate(self)

    def get_training_row_count(self, role: str) -> int:
        """Return how many of the first `all_indices` the `weak` or `strong` learner trains on."""
        return len(self.clean) + (len(self.pool) if role == "strong" else 0)


def draw_split_indices(
    is_labeled: NDArray,
    sizes: SplitSizes,
    origin: ErrorContext,
    split_ids: NDArray | None = None,
    groups: NDArray | None = None,
    is_validation: NDArray | None = None,
) -> SplitIndices:
    """Draw disjoint clean, pool, test and validation indices.

    Args:
        is_labeled: [rows] whether each row has a true label.
        sizes: The requested sizes and the seed. By default a split that `split_ids` names takes all
            its rows. Otherwise the test rows are a quarter of the input (at most 10,000), the clean
            rows a tenth, and the pool is the remainder.
        origin: The context for error messages.
        split_ids: [rows] the user's assignment, as CLEAN, POOL, TEST or TRAIN.
        groups: [rows] zero-based group indices. A group never spans two splits, so its rows that
            exceed the size of its split are excluded.
        is_validation: [rows] whether the user marked a row as validation. Those that
            `sizes.n_validation` does not take belong to their split in `split_ids`.

    Returns:
        The row indices of each split.

    Raises:
        InputError: If a size exceeds the available rows, the pool is empty, a clean row has no
            label, or `split_ids` assigns one group to two splits.
    """
    sizes.validate(origin)
    row_count, labeled_count = len(is_labeled), int(is_labeled.sum())
    generator = np.random.default_rng(sizes.seed)
    order = generator.permutation(row_count)
    if groups is not None:
        group_ranks = generator.permutation(groups.max() + 1)[groups]
        order = order[np.argsort(group_ranks[order], kind="stable")]
        if split_ids is not None:
            _check_groups(groups, split_ids, origin)
    is_available = np.ones(row_count, dtype=bool)

    def draw_rows(
        key: str, size: int | None, is_eligible: NDArray, description: str, permutation: NDArray
    ) -> NDArray:
        candidates = permutation[(is_eligible & is_available)[permutation]]
        if size is not None and size > len(candidates):
            raise origin.make_error(
                None,
                f"{origin.format_key(key)}={size} asks for more rows than exist: there are "
                f"{len(candidates):,} {description}. Reduce {origin.format_key(key)}.",
            )
        selected = candidates[:size]
        is_available[selected if groups is None else np.isin(groups, groups[selected])] = False
        return np.sort(selected)

    n, n_test = None if isinstance(sizes.n, str) else sizes.n, sizes.n_test
    n_validation = None if sizes.n_validation == "all" else int(sizes.n_validation or 0)
    validation = None
    if is_validation is not None and (is_validation := is_validation & is_labeled).any():
        description = "labeled rows marked validation"
        validation = draw_rows("n_validation", n_validation, is_validation, description, order)
    elif n_validation is None:
        key = origin.format_key("n_validation")
        raise origin.make_error(
            None, f"{key}=all, but no labeled row is marked validation. Set {key} to a row count."
        )
    if split_ids is None:
        if n_test is None:
            max_test_count = labeled_count // 2 if n is None else max(labeled_count - n, 0)
            n_test = min(row_count // 4, _MAX_DEFAULT_TEST_ROWS, max_test_count)
        test = draw_rows("n_test", n_test, is_labeled, "labeled rows", order)
        split_ids = np.full(row_count, TRAIN)
    else:
        # If no test row has a label, keep them all so that they get predictions.
        is_usable = is_labeled if is_labeled[split_ids == TEST].any() else True
        test = draw_rows("n_test", n_test, (split_ids == TEST) & is_usable, "test rows", order)
    if (split_ids == CLEAN).any():
        if (is_missing_label := (split_ids == CLEAN) & ~is_labeled).any():
            problem = "a clean row has no label. Label it, or mark it as pool."
            raise origin.make_error("label", problem, int(is_missing_label.argmax()))
        clean = draw_rows("n", n, split_ids == CLEAN, "rows marked clean", order)
    else:
        is_clean_candidate = (split_ids == TRAIN) & is_labeled
        if n is None:
            n = max(row_count // 10, 2)
            if sizes.n == "half":
                training_count = int((np.isin(split_ids, (POOL, TRAIN)) & is_available).sum())
                training_count -= (n_validation or 0) if validation is None else 0
                n = sizes.m or max(training_count // 2, 0)
            n = min(n, int((is_clean_candidate & is_available).sum()))
        description = f"rows eligible for the clean split, excluding the {len(test):,} test rows"
        clean = draw_rows("n", n, is_clean_candidate, description, order)
    is_pool_candidate = (split_ids == POOL) | (split_ids == TRAIN)
    if validation is None:
        description = "labeled rows outside the clean and test splits"
        validation = draw_rows(
            "n_validation", n_validation, is_pool_candidate & is_labeled, description, order
        )
    pool_description = (
        f"rows for the pool, excluding the {len(clean):,} clean and {len(test):,} test rows"
    )
    pool_description += f" and {len(validation):,} validation rows" if len(validation) else ""
    pool = draw_rows("m", sizes.m, is_pool_candidate, pool_description, order[::-1])
    if not len(pool):
        raise origin.make_error(
            None,
            f"There are no {pool_description}. Reduce {origin.format_key('n')} or "
            f"{origin.format_key('n_test')}, or add rows for the pool.",
        )
    return SplitIndices(clean, pool, test, validation)


def _check_groups(groups: NDArray, split_ids: NDArray, origin: ErrorContext) -> None:
    first_rows = np.unique(groups, return_index=True)[1][groups]
    if (is_mismatched := split_ids != split_ids[first_rows]).any():
        row = int(is_mismatched.argmax())
        raise origin.make_error(
            "group",
            f"this {SPLITS[split_ids[row]]} row shares its group with row {first_rows[row]}, a "
            f"{SPLITS[split_ids[first_rows[row]]]} row. Keep each group in one split.",
            row,
        )
