"""Training only the rows of an embedding table that the training data reads."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from w2s_torch.models.layers import lookup_embeddings


class RestrictedEmbedding(nn.Module):
    """An embedding that reads some rows from a trainable copy, and the others from its table.

    A row that no training token reads has a zero gradient, so without weight decay SGD, Adam and
    AdamW never change it. Omitting it saves its gradient, its optimizer state and their updates.

    Args:
        embedding: The whole table.
        token_ids: The ids that occur in the training data.

    Attributes:
        weight: The parameter of `embedding`. It gets no gradient from this module.
        trained_rows: [distinct_id_count, width]: the trainable copy.
    """

    token_ids: Tensor
    row_indices: Tensor

    def __init__(self, embedding: nn.Embedding, token_ids: NDArray) -> None:
        super().__init__()
        self.weight = embedding.weight
        is_trained = np.bincount(token_ids, minlength=len(self.weight)) > 0
        if embedding.padding_idx is not None:
            is_trained[embedding.padding_idx] = False
        row_indices = np.where(is_trained, is_trained.cumsum() - 1, -1)
        for name, values in (("token_ids", is_trained.nonzero()[0]), ("row_indices", row_indices)):
            self.register_buffer(name, torch.from_numpy(values), persistent=False)
        self.trained_rows = nn.Parameter(self.weight.detach()[self.token_ids])
        self._free_buffers: list[NDArray] = []

    def forward(self, input: Tensor) -> Tensor:
        """Return the [..., width] embeddings of the token ids `input`."""
        indices = self.row_indices[input]
        trained = lookup_embeddings(
            indices.clamp(min=0), self.trained_rows, None, self._free_buffers
        )
        frozen = functional.embedding(input, self.weight.detach())
        return torch.where(indices[..., None] >= 0, trained, frozen)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Load a whole table into `trained_rows` too."""
        if (table := state.get(f"{prefix}weight")) is not None:
            rows = table[self.token_ids.to(table.device)]
            state = {f"{prefix}trained_rows": rows} | state
        super()._load_from_state_dict(state, prefix, *args)

    def write_rows(self) -> None:
        """Copy `trained_rows` into the whole table."""
        self.weight.detach()[self.token_ids] = self.trained_rows.detach()
