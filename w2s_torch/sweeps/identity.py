"""The identity of a job: digests of its code, its input files and its config."""

import functools
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from w2s_torch.encoders.weights import digest_model, locate_model
from w2s_torch.sources.raw import RawSource
from w2s_torch.utils.file_digests import digest_files
from w2s_torch.utils.hashing import compute_digest

_LIBRARIES = (
    "w2s_torch", "torch", "torchvision", "numpy", "scipy", "scikit-learn", "timm", "transformers",
    "lightning", "peft",
)  # fmt: skip


@dataclass(frozen=True)
class JobIdentity:
    """Everything that determines the result of a job.

    Attributes:
        code: The output of `compute_code_digest`.
        inputs: The output of `compute_inputs_digest`.
        config: A digest of the job's resolved settings.
        models: The output of `compute_model_digests`. `inputs` covers it.
    """

    code: str
    inputs: str
    config: str
    models: dict[str, list[str]]

    @property
    def digest(self) -> str:
        """One digest of the code, the inputs and the config."""
        return compute_digest(self.code, self.inputs, self.config)


def compute_code_digest(user_objects: Iterable[Any] = ()) -> str:
    """Return a digest of this package's source, its libraries' versions, and user-defined code.

    Args:
        user_objects: Classes and functions. The source file of each one's module is included.
    """
    paths = {getattr(sys.modules[target.__module__], "__file__", None) for target in user_objects}
    return compute_digest(
        _compute_package_digest(), digest_files(sorted(Path(path) for path in paths if path))
    )


def compute_inputs_digest(source: Any, learners: Iterable[tuple[str, Any]]) -> str:
    """Return a digest of the data's files, and of every pretrained model that the learners use.

    Args:
        source: The data source.
        learners: Pairs of a role, `weak` or `strong`, and a learner.
    """
    digests = [source.compute_fingerprint()]
    if isinstance(source, RawSource):
        for role, learner in learners:
            view = source.resolve_view(role, learner.needs)
            if view.is_pretrained and view != source.resolve_view(role):
                digests.append(digest_model(locate_model(view)))
    return compute_digest(digests)


def compute_model_digests(source: Any, learners: Iterable[tuple[str, Any]]) -> dict[str, list[str]]:
    """Return the digests of the pretrained models of each role, `weak` and `strong`.

    Args:
        source: The data source.
        learners: Pairs of a role and a learner.
    """
    digests: dict[str, list[str]] = {"weak": [], "strong": []}
    for role, learner in learners if isinstance(source, RawSource) else ():
        if (view := source.resolve_view(role, learner.needs)).is_pretrained:
            digests[role].append(digest_model(locate_model(view)))
    return digests


@functools.cache
def _compute_package_digest() -> str:
    """Digest the source and not only the version, so that an edit invalidates stored results."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return compute_digest(digest_files(paths), [_get_version(name) for name in _LIBRARIES])


def _get_version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None
