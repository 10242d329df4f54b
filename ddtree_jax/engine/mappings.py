"""What compiling does to a process's memory.

Each program maps some, and Linux aborts a process that has too many mappings. A round of a small
model takes about 500 on a CPU, and the usual limit is 65,530.
"""

import contextlib
import gc
from collections.abc import Callable
from pathlib import Path

import jax

_OWN, _LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_kept = 0  # those that forgetting did not free


def make_room(forget: Callable[[], None]) -> None:
    """Drops JAX's programs, and by `forget` the caller's, if they have taken most of the room."""
    global _kept
    with contextlib.suppress(OSError):  # Other systems have no such limit.
        if _count() - _kept > 0.75 * (int(_LIMIT.read_text()) - _kept):
            forget()
            jax.clear_caches()
            gc.collect()
            _kept = _count()


def _count() -> int:
    return _OWN.read_bytes().count(b"\n")
