"""glibc's allocator, for a process that compiles programs and remakes large caches."""

import contextlib
import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h
_keeps = False


def keep_freed_memory() -> None:
    """One heap for all threads, which keeps what they free. Call it before JAX starts any.

    On a CPU, a new batch then takes the last one's pages. Faulting in fresh ones takes far longer
    than copying the batch, and a heap for each thread would hold its own set.
    """
    global _keeps
    with contextlib.suppress(AttributeError):  # Other C libraries have no such call.
        for setting in ((_ARENA_MAX, 1), (_TRIM_THRESHOLD, 2**31 - 1), (_MMAP_THRESHOLD, 2**25)):
            ctypes.CDLL(None).mallopt(*setting)
        _keeps = True


def return_scratch() -> None:
    """The compiler's threads free much, which only a single heap would use again."""
    if not _keeps:
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
