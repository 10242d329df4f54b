"""Which GPU a computation is for, and which kernels it can run."""

import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ddtree_jax.errors import InputError

WIDEST_HEAD = 256
"""What every attention kernel takes, on every GPU."""
_WIDEST_IN_SLICES = 576
_OLDEST_JAX = (0, 11, 2)

# The major compute capabilities that run each attention kernel.
KERNELS = {"sm90": (9,), "sm100": (10,), "sm120": (9, 10, 12)}


class Gpu(NamedTuple):
    """What tiling needs to know of a GPU. `shared_bytes` is the most that one block may use."""

    name: str
    major: int
    multiprocessors: int
    shared_bytes: int


H100 = Gpu("NVIDIA H100", 9, 132, 232_448)
B200 = Gpu("NVIDIA B200", 10, 148, 232_448)
RTX_PRO_6000 = Gpu("NVIDIA RTX PRO 6000", 12, 188, 101_376)


def current_device() -> Any:
    """The device that JAX compiles for. Under `jax.default_device` it need not be present."""
    chosen = jax.config.values["jax_default_device"]
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def current_gpu() -> Gpu | None:
    """The NVIDIA GPU that JAX compiles for, if it is one."""
    device = current_device()
    capability = re.match(r"(\d+)\.\d", str(getattr(device, "compute_capability", "")))
    if device.platform not in ("gpu", "cuda") or capability is None:
        return None
    major = int(capability[1])
    shared_bytes = (H100 if major in (9, 10) else RTX_PRO_6000).shared_bytes
    return Gpu(device.device_kind, major, device.core_count, shared_bytes)


def interpreted_gpu(kernel: str) -> Gpu:
    """The GPU that the interpreter imitates for a kernel, with one multiprocessor.

    The interpreter runs thread blocks one after another, so splitting the keys would only cost
    time.
    """
    gpu = {"sm90": H100, "sm100": B200, "sm120": B200}[kernel]
    return gpu._replace(multiprocessors=1)


def require_support(
    kernel: str, gpu: Gpu | None, head_size: int, dtype: jax.typing.DTypeLike
) -> None:
    """Raises `InputError` unless the kernel runs on `gpu`, or, given None, in the interpreter."""
    dtypes = ("bfloat16", "float16") if gpu else ("bfloat16", "float16", "float32")
    # Wider heads fit in shared memory only with the smallest tiles, and on the largest GPUs.
    has_room = kernel == "sm120" and (gpu or H100).shared_bytes == H100.shared_bytes
    widest = _WIDEST_IN_SLICES if has_room else WIDEST_HEAD
    if jax.__version_info__ < _OLDEST_JAX:
        need = f"jax 0.11.2 or later, not {jax.__version__}; upgrade jax on Python 3.12"
    elif gpu and gpu.major not in KERNELS[kernel]:
        capabilities = " or ".join(f"{major}.x" for major in KERNELS[kernel])
        need = f"compute capability {capabilities}, not the {gpu.name}'s {gpu.major}.x; use one"
    elif head_size > widest:
        need = f"heads of at most {widest}, not {head_size}; use another model"
    elif jnp.dtype(dtype).name not in dtypes:
        need = f"16-bit operands, not {jnp.dtype(dtype).name}; pass --dtype bfloat16"
    else:
        return
    raise InputError(f"attention {kernel!r} needs {need}, or pass --attention xla")
