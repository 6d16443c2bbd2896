"""The one exception for bad input."""


class UsageError(ValueError):
    """An option, an argument or a file cannot be used. The message names the cause, so programs print no traceback."""
