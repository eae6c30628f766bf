"""The errors that probekit raises on purpose. Their messages are written for the user."""

from collections.abc import Iterable
from difflib import get_close_matches


class ProbekitError(Exception):
    """Something went wrong, and the message says what."""


class InputError(ProbekitError, ValueError):
    """A recipe, option, file or argument that cannot be used as it is."""


class StorageError(ProbekitError):
    """Work could not be written. The run stops, and what it had stored is kept."""


class Unshareable(ProbekitError):
    """These cells cannot run in one batch. The stage runs them one at a time instead."""


def suggest(word: object, known: Iterable[object]) -> str:
    """The sentence that ends an error about `word`: the nearest known name, else the choices."""
    names = {str(name).casefold(): str(name) for name in known}
    if close := get_close_matches(str(word).casefold(), names, n=1):
        return f'Did you mean "{names[close[0]]}"?'
    if not names:
        return "There are none."
    choices = list(names.values())
    return f"Choose from: {', '.join(choices[:20])}{', ...' if len(choices) > 20 else '.'}"


def cause(error: BaseException) -> str:
    """One message for any exception. The type is named only when the error is not ours."""
    return str(error) if isinstance(error, ProbekitError) else f"{type(error).__name__}: {error}"
