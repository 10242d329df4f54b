"""Compiles the engine's programs, and keeps them in memory and on disk.

JAX's own persistent cache is keyed by the traced program, and on a CPU tracing takes longer than
all the rest of a short command. Ours is keyed by everything that can affect tracing. That is known
only while no code but this package's runs, so only the `ddtree` command turns it on, and loading a
user's file turns it off.
"""

import contextlib
import copyreg
import functools
import os
import pickle
import platform
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache

from ddtree_jax.files import code
from ddtree_jax.files.storage import cache_folder, digest, read_sealed, write_sealed
from ddtree_jax.ops.memory import options_for_writing

_PACKAGE = Path(__file__).parents[1]
_SECONDS_KEPT = 30 * 24 * 3600  # from its last use
_is_on = False


def turn_on() -> None:
    global _is_on
    _is_on = True


def compiled(function: Callable[..., Any], arguments: tuple[Any, ...], donates: bool) -> Any:
    """Compiles one of `decode.programs` for such arguments. It may donate the pool, the third."""
    leaves, structure = jax.tree.flatten(arguments)
    types = ((x.shape, x.dtype, getattr(x, "sharding", None)) for x in leaves)
    return _compiled(function, donates, structure, tuple(types))


# Each program takes hundreds of memory mappings on a CPU, and Linux aborts a process at 65,530.
@functools.lru_cache(maxsize=48)
def _compiled(function: Any, donates: bool, structure: Any, types: tuple[Any, ...]) -> Any:
    shapes = [jax.ShapeDtypeStruct(shape, dtype, sharding=place) for shape, dtype, place in types]
    arguments = jax.tree.unflatten(structure, shapes)
    target = arguments[0]

    def compile_it() -> Any:
        # JAX keeps a program for as long as its function lives, so each gets a function of its own.
        own = functools.wraps(function)(lambda *given: function(*given))
        lowered = jax.jit(own, donate_argnums=(2,) * donates).lower(*arguments)
        return lowered.compile(options_for_writing(target.dtype, target.mesh, lowered))

    # Loading such a target has registered the kernels, which a stored program calls.
    is_simple = target.backend.packs_weights and jax.process_count() == 1
    if not (_is_on and is_simple) or code.has_run():
        return compile_it()

    inputs = [re.sub(r" at 0x\w+", "", str(structure)), [f"{x.dtype}{x.shape}" for x in shapes]]
    path = cache_folder() / "programs" / digest([_environment_digest(), function.__name__, inputs])
    if stored := read_sealed(path):
        with contextlib.suppress(Exception):  # If loading fails for any reason, compile it again.
            path.touch()
            program, results = pickle.loads(stored)
            trees = (jax.tree.structure((arguments, {})), results)
            return serialize_executable.deserialize_and_load(
                program, *trees, execution_devices=list(target.mesh.devices.flat)
            )
    with _without_jax_cache():
        ready = compile_it()
    copyreg.pickle(type(_default_layout()), lambda _: (_default_layout, ()))
    with contextlib.suppress(OSError):  # A read-only cache folder only costs time.
        program, _, results = serialize_executable.serialize(ready)
        write_sealed(path, pickle.dumps((program, results)))
        for other in path.parent.iterdir():
            if time.time() - other.stat().st_mtime > _SECONDS_KEPT:
                other.unlink()
    return ready


def _default_layout() -> object:
    """JAX's default layout, which must be unpickled as the same singleton.

    With a copy of it in their types, a loaded program's results fail to trace.
    """
    return getattr(jax.typeof(0), "layout", None)


@contextlib.contextmanager
def _without_jax_cache() -> Iterator[None]:
    """Turns off JAX's compilation cache during the block.

    A program from that cache would be serialised without its code, and fail when it runs.
    """
    before = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", before)
        compilation_cache.reset_cache()


@functools.cache
def _environment_digest() -> str:
    sources = [path.read_text() for path in sorted(_PACKAGE.rglob("*.py"))]
    processor = [platform.machine(), platform.node(), os.cpu_count()]
    with contextlib.suppress(OSError):
        processor += re.findall(r"(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text())[:1]
    settings = {k: v for k, v in os.environ.items() if k.startswith(("JAX_", "XLA_", "CXX"))}
    versions = (jax.__version__, jaxlib.version.__version__, platform.python_version())
    return digest([sources, processor, settings, versions])
