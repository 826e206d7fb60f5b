"""Built-in image data sets: digits, MNIST, Fashion-MNIST and CIFAR-10."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
lazy from filelock import FileLock
lazy from sklearn.datasets import load_digits
lazy from torchvision import datasets

from w2s_torch.data.error_context import ErrorContext
from w2s_torch.data.splits import TEST, TRAIN, draw_split_indices
from w2s_torch.encoders.config import EncoderConfig
from w2s_torch.encoders.weights import summarize_error
from w2s_torch.sources.raw import RawData, RawSource
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.file_digests import digest_files
from w2s_torch.utils.files import get_cache_directory
lazy from w2s_torch.encoders import Images

_RESNET = "timm/resnet18.a1_in1k"


@dataclass(frozen=True, kw_only=True)
class Digits(RawSource):
    """scikit-learn's 1,797 handwritten digits of 8 × 8 pixels (Alpaydin and Kaynak)."""

    default_views: ClassVar = {
        "weak": EncoderConfig("pooled", size=4),
        "strong": EncoderConfig("random", features=576),
    }

    n: int | str | None = 100
    n_test: int | None = 600

    def __post_init__(self) -> None:
        super().__post_init__()
        draw_split_indices(np.ones(1797, dtype=bool), self.sizes, ErrorContext("digits"))

    def read(self) -> RawData:
        """Return the images [1797, 8, 8] and their labels."""
        digits = load_digits()
        return RawData(
            Images(digits.images, white=16), {"label": digits.target}, ErrorContext("digits")
        )


@dataclass(frozen=True, kw_only=True)
class TorchvisionSource(RawSource):
    """A data set that torchvision reads from `root`, and downloads if it is missing.

    Clean and pool rows are drawn from the training split, and test rows from the test split. Test
    row indices start after the last training row.

    Attributes:
        dataset_name: The class name in `torchvision.datasets`.
        split_sizes: The row counts of the training and test splits.
        root: The data directory. The default is `datasets` in the cache directory.
    """

    dataset_name: ClassVar[str]
    split_sizes: ClassVar[tuple[int, int]] = (60_000, 10_000)

    root: str | None = None
    n: int | str | None = 200
    m: int | None = 10_000
    n_test: int | None = 2_000

    def __post_init__(self) -> None:
        super().__post_init__()
        split_markers = np.repeat([TRAIN, TEST], self.split_sizes)
        draw_split_indices(
            np.ones(len(split_markers), dtype=bool),
            self.sizes,
            ErrorContext(self.dataset_name),
            split_markers,
        )

    def read(self) -> RawData:
        """Read both splits.

        Returns:
            The training images followed by the test images, with `label` and `split` arrays.

        Raises:
            InputError: The files cannot be read or downloaded.
        """
        (x, y), (x_test, y_test) = (
            self._read_split(self._get_root(), train) for train in (True, False)
        )
        arrays = {
            "label": np.concatenate([y, y_test]),
            "split": np.repeat(["train", "test"], [len(y), len(y_test)]),
        }
        return RawData(Images(np.concatenate([x, x_test])), arrays, ErrorContext(self.dataset_name))

    def _get_root(self) -> Path:
        root = get_cache_directory() / "datasets" if self.root is None else Path(str(self.root))
        return root.expanduser()

    def _read_split(self, root: Path, train: bool) -> tuple[NDArray, NDArray]:
        dataset_class = getattr(datasets, self.dataset_name)
        try:
            try:
                dataset = dataset_class(root, train=train)
            except RuntimeError as error:
                if "download=True" not in str(error):
                    raise
                root.mkdir(parents=True, exist_ok=True)
                with FileLock(root / f".{self.dataset_name}.lock"):
                    dataset = dataset_class(root, train=train, download=True)
        except (AssertionError, EOFError, OSError, RuntimeError, ValueError) as error:
            hint = self._format_download_hint(dataset_class, root)
            raise InputError(
                f"Could not read or download {self.dataset_name} in {root} "
                f"({summarize_error(error)}).\n"
                f"{hint}, or set data.root to a directory that contains them."
            ) from None
        return np.asarray(dataset.data), np.asarray(dataset.targets)

    def _format_download_hint(self, dataset_class: Any, root: Path) -> str:
        files = ", ".join(name for name, _ in dataset_class.resources)
        directory = root / self.dataset_name / "raw"
        return f"Fetch {files} from {dataset_class.mirrors[0]} and unpack them in {directory}"


@dataclass(frozen=True, kw_only=True)
class Mnist(TorchvisionSource):
    """MNIST (LeCun, Cortes and Burges)."""

    dataset_name: ClassVar = "MNIST"
    default_views: ClassVar = {
        "weak": EncoderConfig("pooled", size=7),
        "strong": EncoderConfig(_RESNET, size=96),
    }

    def compute_fingerprint(self) -> str:
        """Return a digest of the data files and encoders. Missing files are downloaded."""
        directory = self._get_root() / self.dataset_name / "raw"
        if len(list(directory.glob("*-ubyte"))) < 4:
            self.read()  # downloads them
        return digest_files(sorted(directory.glob("*-ubyte"))) + super().compute_fingerprint()


@dataclass(frozen=True, kw_only=True)
class FashionMnist(Mnist):
    """Fashion-MNIST (Xiao, Rasul and Vollgraf)."""

    dataset_name: ClassVar = "FashionMNIST"
    default_views: ClassVar = {
        "weak": EncoderConfig("pooled", size=4),
        "strong": EncoderConfig(_RESNET, size=96),
    }


@dataclass(frozen=True, kw_only=True)
class Cifar10(TorchvisionSource):
    """CIFAR-10 (Krizhevsky). torchvision checks its files' digests before it unpickles them."""

    dataset_name: ClassVar = "CIFAR10"
    split_sizes: ClassVar = (50_000, 10_000)
    default_views: ClassVar = {
        "weak": EncoderConfig("random"),
        "strong": EncoderConfig(_RESNET, size=128),
    }

    n: int | str | None = 2_000

    def _format_download_hint(self, dataset_class: Any, root: Path) -> str:
        return f"Fetch {dataset_class.url} and unpack its files in {root}"
