"""Builds `kernels.cc`, keeps the result in the cache folder, and hands it to XLA."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib.version
from jaxtyping import Array

from ddtree_jax.files.storage import cache_folder, digest, write_atomically
from ddtree_jax.progress import log

_FOLDER = Path(__file__).parent
# Left to itself, GCC fuses a multiplication with its sum in some tiles and not in others.
_ALWAYS_FUSE = ("-ffp-contract=fast", "--param=avoid-fma-max-bits=0")
_FLAGS = ("-std=c++17", "-O3", "-fPIC", "-w", *_ALWAYS_FUSE)


def call(kernel: str, shape: tuple[int, ...], *operands: Array) -> Array:
    """Only once `is_ready` has said so. The result is float32."""
    result = jax.ShapeDtypeStruct(shape, jnp.float32)
    output: Array = jax.ffi.ffi_call(f"ddtree_{kernel}", result, vmap_method="sequential")(
        *operands
    )
    return output


@functools.cache
def is_ready() -> bool:
    """Builds the kernels if need be. `$CXX` is the compiler; empty, it turns them off."""
    compiler, *flags = shlex.split(os.environ.get("CXX", "c++")) or [""]
    if not compiler:
        return False
    try:
        kernels = ctypes.CDLL(os.fspath(_built([compiler, "-march=native", *_FLAGS, *flags])))
    except (OSError, subprocess.CalledProcessError) as error:
        reason = (getattr(error, "stderr", "").strip() or str(error)).splitlines()[0]
        log.warning(
            "decoding is slower without the CPU kernels, which could not be built (%s); install "
            "a C++ compiler, or set CXX to an empty string to do without",
            reason,
        )
        return False
    for name in ("ddtree_product", "ddtree_attention"):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(kernels[name]), platform="cpu")
    return True


def _built(command: list[str]) -> Path:
    def run(*arguments: str | Path) -> str:
        line = [*command, *arguments]
        return subprocess.run(line, input="", capture_output=True, check=True, text=True).stdout

    # The predefined macros name the compiler and the processor's instructions, so machines that
    # share a cache folder do not load one another's code.
    macros = sorted(run("-dM", "-E", "-x", "c++", "-").splitlines())
    sources = [path.read_text() for path in [_FOLDER / "kernels.cc", *sorted(_FOLDER.glob("*.h"))]]
    identity = digest([command, macros, jaxlib.version.__version__, sources])
    path = cache_folder() / "kernels" / f"{identity}.so"
    if not path.exists():
        log.debug("Building the CPU kernels")
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder) / path.name
            run("-shared", "-I", jax.ffi.include_dir(), _FOLDER / "kernels.cc", "-o", built)
            write_atomically(path, built.read_bytes())
    return path
