"""The errors of a declaration: a mistake in it or in a size, and a kernel that declines a config."""

from veritune.storage.errors import InputError, VerituneError


class DeclarationError(InputError):
    """A mistake in the arguments of `tunable`."""


class NotApplicable(VerituneError):
    """Raised by a kernel to decline a config, or by `inputs` to decline sizes that make no sense."""


class NotANumber(InputError):
    """`inputs` failed on a size that was given as text, such as "4O96", where a number belongs."""

    def __init__(self, message: str, size: str = "") -> None:
        super().__init__(message)
        self.size = size
