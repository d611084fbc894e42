"""Wording shared by the errors for bad options and recipes."""

import difflib
from collections.abc import Iterable

from torch import Tensor


def nearest(given: object, valid: Iterable[str]) -> str:
    """' Did you mean ...?', or nothing where no valid name is near."""
    matches = difflib.get_close_matches(str(given).lower(), list(valid), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def unknown(what: str, given: object, valid: Iterable[str]) -> ValueError:
    names = list(valid)
    return ValueError(f"Unknown {what} {given!r}.{nearest(given, names)} Use one of {names}.")


def described(given: object) -> str:
    """What was passed in place of a certain kind of tensor."""
    if isinstance(given, Tensor):
        return f"a {given.dtype} tensor of shape {tuple(given.shape)}"
    return f"a {type(given).__name__}"


def check_bool(what: str, given: object) -> bool:
    if not isinstance(given, bool):
        raise ValueError(f"{what} must be True or False, not {given!r}.")
    return given
