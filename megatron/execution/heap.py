"""Returns the C library's unused pages to the system."""

import ctypes

C_LIBRARY = ctypes.CDLL(None)


def release_freed_memory() -> None:
    """glibc keeps the pages of freed tensors below 32 MiB, and cannot use them for larger ones. Give them back."""
    if trim := getattr(C_LIBRARY, "malloc_trim", None):
        trim(0)
