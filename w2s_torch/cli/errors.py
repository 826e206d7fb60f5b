"""Formatting of user errors as one or two lines, without a traceback."""

import difflib
import os
import re
import sys
from typing import NoReturn

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import ConfigAttributeError, OmegaConfBaseException

from w2s_torch.utils.errors import InputError
from w2s_torch.utils.files import is_disk_full

USER_ERRORS = (InputError, HydraException, OmegaConfBaseException, OSError)


def exit_with_error(error: BaseException) -> NoReturn:
    """Print the message of `error` to stderr, and exit with status 2."""
    print(f"error: {format_error(error)}", file=sys.stderr)
    sys.exit(2)


def format_error(error: BaseException) -> str:
    """Return the cause of `error` and a hint, in at most two lines."""
    if isinstance(error, InputError):
        return str(error)
    if is_disk_full(error):
        return (
            f"Cannot write {error.filename or 'the outputs'}: {os.strerror(error.errno or 0)}.\n"
            "Free disk space and repeat the command. Earlier results are unchanged."
        )
    if re.search("hydra/launcher/(joblib|submitit_(local|slurm))'", str(error)):
        return "This launcher is not installed. In w2s_torch's checkout: pip install '.[sweeps]'."
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={name} is unknown. Choose from: {', '.join(error.options)}."
    if unknown := re.match(r"Could not override '([^']+)'", str(error)):
        return f"{unknown[1]} is not a setting. {_suggest_key(error.__cause__)}"
    return " ".join(str(error).strip().splitlines()[:2])


def _suggest_key(cause: BaseException | None) -> str:
    """Return a hint with the key most similar to the unknown one, or with its siblings."""
    if isinstance(cause, ConfigAttributeError) and cause.parent_node is not None:
        names = [name for name in cause.parent_node if not name.startswith("_")]
        for closest in difflib.get_close_matches(str(cause.key), names, 1):
            return f"Did you mean {str(cause.full_key).removesuffix(str(cause.key))}{closest}?"
        if "." in str(cause.full_key):
            return f"The keys at that level are: {', '.join(names)}."
    return "Add --cfg job to the rest of the command to list the settings."
