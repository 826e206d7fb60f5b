"""Map-style datasets of tokenized texts and of images, and their batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from w2s_torch.encoders import Images
from w2s_torch.utils.errors import InputError


class TokenBatch(NamedTuple):
    """Rows of tokens, concatenated without padding.

    Attributes:
        tokens: int64 [3, token_count]: token ids, token type ids, and positions within the row.
        offsets: int32 [row_count + 1]: row i is `tokens[:, offsets[i]:offsets[i + 1]]`.
        lengths: Each row's token count, on the host, so that no layer waits for the device.
    """

    tokens: Tensor
    offsets: Tensor
    lengths: Sequence[int]

    def to(self, device: torch.device | str, non_blocking: bool = False) -> TokenBatch:
        """Return the batch on `device`."""
        return TokenBatch(
            self.tokens.to(device, non_blocking=non_blocking),
            self.offsets.to(device, non_blocking=non_blocking),
            self.lengths,
        )


def collate_tokens(rows: Sequence[NDArray]) -> TokenBatch:
    """Concatenate `rows`, each [2, length] (token ids and token type ids), into one batch."""
    lengths = [row.shape[1] for row in rows]
    offsets = np.cumsum([0, *lengths])
    positions = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
    tokens = np.vstack([np.concatenate(rows, axis=1), positions], dtype=np.int64)
    return TokenBatch(torch.from_numpy(tokens), torch.from_numpy(offsets).int(), tuple(lengths))


def _to_numpy_index(index: Any) -> Any:
    return index.cpu().numpy() if isinstance(index, Tensor) else index


@dataclass(frozen=True, eq=False)
class TokenRows(Dataset):
    """Tokenized rows in one flat array. A selection shares that array.

    Attributes:
        values: int32 [2, token_count]: token ids and token type ids.
        starts: [row_count]: each row's first column in `values`.
        lengths: [row_count]: each row's token count.
        truncated_counts: [row_count, 2]: tokens removed from the prompt, and from the answer.
            A single text counts as an answer.
    """

    values: NDArray
    starts: NDArray
    lengths: NDArray
    truncated_counts: NDArray

    collate = staticmethod(collate_tokens)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> NDArray:
        return self.values[:, self.starts[index] : self.starts[index] + self.lengths[index]]

    def select(self, index: Any) -> TokenRows:
        """Return the rows at a slice, a boolean mask or a sequence of indices."""
        index = _to_numpy_index(index)
        return replace(
            self,
            starts=self.starts[index],
            lengths=self.lengths[index],
            truncated_counts=self.truncated_counts[index],
        )

    def get_batch(self, index: Any = slice(None)) -> TokenBatch:
        """Return the rows at `index` as one batch."""
        rows = self.select(index)
        return collate_tokens([rows[row] for row in range(len(rows))])

    def find_identical_choices(self, choice_counts: int | Sequence[int] | NDArray = 2) -> NDArray:
        """Find the examples in which two choices have the same tokens, as after truncation.

        No model can rank such choices, so the caller should count them and exclude them.

        Args:
            choice_counts: The number of consecutive rows in each example, or one number for all.

        Returns:
            A boolean mask, [example_count].

        Raises:
            InputError: If the counts do not sum to the row count.
        """
        counts = np.asarray(choice_counts)
        if counts.ndim == 0:
            counts = np.full(len(self) // counts, counts)
        if counts.sum() != len(self):
            raise InputError(
                f"choice_counts sums to {counts.sum()}, but there are {len(self)} rows. "
                "Give one row for each choice."
            )
        is_identical = [
            len({self[row][0].tobytes() for row in range(end - count, end)}) < count
            for count, end in zip(counts, counts.cumsum(), strict=True)
        ]
        return np.array(is_identical, dtype=bool)


def collate_images(rows: Sequence[Tensor]) -> Tensor:
    """Stack `rows`, each [3, height, width], into a channels-last batch."""
    return torch.stack([row.permute(1, 2, 0) for row in rows]).permute(0, 3, 1, 2)


@dataclass(frozen=True, eq=False)
class ImageRows(Dataset):
    """Images that are decoded and transformed when they are read.

    Attributes:
        images: Files, PIL images or an array.
        transform: The model's own preprocessing, from `Images` to [row_count, 3, height, width].
        indices: [row_count]: the selected rows of `images`.
    """

    images: Images
    transform: Callable[[Images], Tensor]
    indices: NDArray

    collate = staticmethod(collate_images)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Tensor:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Any) -> list[Tensor]:
        return list(self.transform(self.images.select(self.indices[indices])))

    def __getstate__(self) -> dict[str, Any]:
        # DataLoader workers receive the dataset by pickle, which rejects a closure.
        return vars(self) | {"transform": cloudpickle.dumps(self.transform)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, transform=cloudpickle.loads(state["transform"]))

    def select(self, index: Any) -> ImageRows:
        """Return the rows at a slice, a boolean mask or a sequence of indices."""
        return replace(self, indices=self.indices[_to_numpy_index(index)])

    def get_batch(self, index: Any = slice(None)) -> Tensor:
        """Return the rows at `index` as one batch."""
        return collate_images(self.__getitems__(_to_numpy_index(index)))
