"""Location, download and hashing of a pretrained model's files."""

import hashlib
import importlib
import json
import os
from contextlib import suppress
from pathlib import Path
from textwrap import shorten
from types import ModuleType
from typing import Any

lazy import torch
lazy from torchvision import models

from w2s_torch.encoders.config import EncoderConfig
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.file_digests import digest_files
from w2s_torch.utils.files import get_cache_directory, write_atomically

_CONFIG_PATTERNS = ["*.json", "*.txt", "*.model", "1_Pooling/config.json"]
_WEIGHT_PATTERNS = ["model*.safetensors", "pytorch_model*.bin"]
_ADAPTER_FILES = ["adapter_model.safetensors", "adapter_model.bin"]
_CHAT_TEMPLATE = "chat_template.jinja"


def import_optional(package: str) -> ModuleType:
    """Import an optional dependency of the `encoders` extra.

    Args:
        package: The dotted module name.

    Returns:
        The module.

    Raises:
        InputError: The package is not installed.
    """
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError:
        raise InputError(
            f"This run needs {package.partition('.')[0]}. In w2s_torch's checkout: "
            "pip install '.[encoders]'. "
            "The encoders pixels, pooled, random and tfidf do not require it."
        ) from None


def read_json(path: Path) -> Any:
    """Return the content of a model's optional JSON file, or an empty dict."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def summarize_error(error: Exception) -> str:
    """Return the type and message of `error` as one line of at most 160 characters."""
    return shorten(f"{type(error).__name__}: {error}", 160, placeholder=" …")


def digest_model(model_path: Path, is_legacy: bool = False) -> str:
    """Hash a weights file, or the weights, adapter and preprocessing files of a directory.

    Args:
        model_path: The result of `locate_model`.
        is_legacy: Whether to compute the digest that a student of `version=1` stores.

    Returns:
        A hexadecimal SHA-256 digest.
    """
    if model_path.is_file():
        return digest_files([model_path])
    patterns = [
        *_CONFIG_PATTERNS,
        next(pattern for pattern in _WEIGHT_PATTERNS if any(model_path.glob(pattern))),
    ]
    if not is_legacy:
        patterns += [*_ADAPTER_FILES, _CHAT_TEMPLATE]
    return digest_files(sorted(path for pattern in patterns for path in model_path.glob(pattern)))


def locate_model(view: EncoderConfig) -> Path:
    """Return the local path of a pretrained model, downloading it if necessary.

    Args:
        view: The encoder settings.

    Returns:
        The weights file of a torchvision model, or the directory of any other model.

    Raises:
        InputError: The path has no model, the download fails, or `view.revision` is set for a local
            directory.
    """
    if view.name.startswith("torchvision/"):
        return _locate_torchvision_weights(view)
    directory = Path(view.name).expanduser()
    if not directory.is_dir():
        if directory.is_absolute() or view.name.startswith(".") or len(directory.parts) > 2:
            raise InputError(f"The model directory {directory} does not exist. Check `name`.")
        return _download_snapshot(view.name, view.revision)
    if view.revision is not None:
        raise InputError(
            f"revision={view.revision} applies to a model on Hugging Face, and {view.name} is a "
            "local directory. Remove the revision."
        )
    if not _has_model_files(directory):
        raise InputError(
            f"{directory} contains no model. It requires config.json and model.safetensors, "
            "as save_pretrained writes them."
        )
    return directory.resolve()


def get_revision(view: EncoderConfig, model_path: Path) -> str | None:
    """Return the commit of the Hub snapshot at `model_path`, or else `view.revision`."""
    is_snapshot = (
        model_path.parent.name == "snapshots" and not Path(view.name).expanduser().is_dir()
    )
    return model_path.name if is_snapshot else view.revision


def get_torchvision_weights(name: str) -> Any:
    """Look up a torchvision weights enum member.

    Args:
        name: `torchvision/MODEL` for the default weights, or `torchvision/MODEL.WEIGHTS`.

    Returns:
        The member, which provides `url` and `transforms`.

    Raises:
        InputError: The model or the weights are unknown.
    """
    model, _, version = name.removeprefix("torchvision/").partition(".")
    if model not in models.list_models(models):
        raise InputError(f"{name} is unknown. torchvision.models.list_models() gives the names.")
    versions = models.get_model_weights(model).__members__
    if (version or "DEFAULT") not in versions:
        raise InputError(f"{name} is unknown. The weights of {model} are {', '.join(versions)}.")
    return versions[version or "DEFAULT"]


def _locate_torchvision_weights(view: EncoderConfig) -> Path:
    url = get_torchvision_weights(view.name).url
    if view.weights is not None:
        if not (path := Path(view.weights).expanduser()).is_file():
            raise InputError(f"The weights {path} of {view.name} do not exist. Check `weights`.")
        return path.resolve()
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), path.stem.rpartition("-")[2])
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Could not download the weights of {view.name} ({summarize_error(error)}). "
                f"Fetch {url} manually and save it as {path}, or set the view's `weights` to its "
                "path."
            ) from None
    return path


def _has_model_files(directory: Path) -> bool:
    return (directory / "config.json").exists() and any(
        any(directory.glob(pattern)) for pattern in _WEIGHT_PATTERNS
    )


def _get_marker_path(name: str, revision: str | None) -> Path:
    key = name if revision is None else f"{name}@{revision}"
    return get_cache_directory() / "models" / hashlib.sha256(key.encode()).hexdigest()[:32]


def _build_download_bar_class(hub: Any) -> type:
    """Return the Hub's progress bar, shown only on a terminal and after one second."""

    class DownloadBar(hub.utils.tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{"disable": None, "delay": 1} | kwargs)

    return DownloadBar


def _download_snapshot(name: str, revision: str | None) -> Path:
    """Return the model's snapshot directory. No request is made after one full download.

    A marker file records the download, because the Hub cache may hold a partial snapshot that
    another program fetched.
    """
    for marker_revision in (revision, None):  # the default revision may be the requested commit
        if (marker_path := _get_marker_path(name, marker_revision)).exists():
            directory = Path(os.fsdecode(marker_path.read_bytes()))
            if revision in (marker_revision, directory.name) and _has_model_files(directory):
                return directory
    hub, repository = import_optional("huggingface_hub"), name
    if name.startswith("timm/") and "." not in name:  # timm knows each model's default weights
        defaults = import_optional("timm").get_pretrained_cfg(name.removeprefix("timm/"))
        repository = getattr(defaults, "hf_hub_id", None) or name
    try:
        for weight_pattern in _WEIGHT_PATTERNS:
            directory = Path(
                hub.snapshot_download(
                    repository,
                    revision=revision,
                    allow_patterns=[
                        *_CONFIG_PATTERNS,
                        *_ADAPTER_FILES,
                        _CHAT_TEMPLATE,
                        weight_pattern,
                    ],
                    ignore_patterns=["onnx/*", "openvino/*", "coreml/*"],
                    tqdm_class=_build_download_bar_class(hub),
                )
            )
            if _has_model_files(directory):
                for marker_revision in (revision, directory.name):
                    with (
                        suppress(OSError),
                        write_atomically(_get_marker_path(name, marker_revision)) as temporary_path,
                    ):
                        temporary_path.write_bytes(os.fsencode(directory))
                return directory
        reason = "it has no PyTorch weights"
    except Exception as error:  # the client's errors share no base class
        reason = summarize_error(error)
    name += "" if revision is None else f" --revision {revision}"
    raise InputError(
        f"Could not get the model {name} from Hugging Face ({reason}).\nCheck the name, or run "
        f"`hf download {name} --local-dir DIR` elsewhere and give DIR as the view's name."
    )
