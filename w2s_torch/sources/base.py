"""The interface of a data source."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from w2s_torch.utils.serializable import InputRequirements
lazy from w2s_torch.data.module import W2SData


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    """The settings of one `data=` option. Construction validates them without importing torch.

    Attributes:
        seed: The seed for sampling and splitting rows.
    """

    seed: int = 0

    @abstractmethod
    def load(self, weak: InputRequirements, strong: InputRequirements) -> W2SData:
        """Load the data set.

        Args:
            weak: The input requirements of the teacher.
            strong: The input requirements of the student.

        Returns:
            The clean, pool and test splits, with features for both learners.
        """

    def compute_fingerprint(self) -> str:
        """Return a digest of the input files and model weights, or "" if there are none."""
        return ""
