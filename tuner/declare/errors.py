"""What a declaration can get wrong, and how a kernel declines."""

import difflib
from collections.abc import Iterable

from veritune.storage.errors import InputError, VerituneError


class DeclarationError(InputError):
    """A mistake in the arguments of `tunable`."""


class NotApplicable(VerituneError):
    """Raised by a kernel to decline a config, or by `inputs` to decline sizes that make no sense."""


def listing(names: Iterable[object]) -> str:
    """`a, b and c`."""
    *others, last = [str(name) for name in names] or ["none"]
    return f"{', '.join(others)} and {last}" if others else last


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append when `word` looks like a misspelling, else nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f' Did you mean "{close[0]}"?' if close else ""
