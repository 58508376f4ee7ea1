"""The errors of a declaration: a mistake in it, and a kernel that declines a config."""

from veritune.storage.errors import InputError, VerituneError


class DeclarationError(InputError):
    """A mistake in the arguments of `tunable`."""


class NotApplicable(VerituneError):
    """Raised by a kernel to decline a config, or by `inputs` to decline sizes that make no sense."""
