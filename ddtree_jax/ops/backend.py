"""All that differs between kinds of device: the operations, and a few tuning numbers.

Code above `ops` takes these from a `Backend`, and never asks which device it is on.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array

from ddtree_jax.cpu import interrupts, library
from ddtree_jax.errors import InputError
from ddtree_jax.ops import heads, memory, norm
from ddtree_jax.ops.matmul.gpu_kernel import Kernel, kernel_for
from ddtree_jax.ops.matmul.xla import Matmul, cpu_xla_matmul, gpu_xla_matmul, xla_matmul
from ddtree_jax.ops.top_k import TOP_K_IN_KERNEL, TOP_K_IN_XLA, TopK
from ddtree_jax.pallas.gpus import KERNELS
from ddtree_jax.pallas.tiling import PAGE_SIZE


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Backend:
    """The operations and tuning numbers of one kind of device.

    The defaults are plain XLA on an accelerator, which is what a TPU gets.

    Attributes:
        dtype: The default dtype of the arithmetic.
        matmul: The matmul with a dense weight.
        kernel: The matmul with its fused operations, on a GPU that can run it.
        normalise_output: Replaces `normalise` for the target's last norm.
        split_heads: The kernel that splits the fused QKV projection into heads and applies RoPE, if
            there is one.
        allocate: Makes the arrays of the KV cache, whose contents do not matter.
        is_interrupted: Tells a compiled loop of rounds whether a request is waiting, on a back end
            that can.
        attention: The implementation of attention that a target starts with.
        prefill_attention: The implementation for prefill; the target's own if None.
        packs_weights: Whether weights are laid out for the C++ matmul. Each token then has
            the same bits in any tree or batch.
        skips_padding: Whether a forward pass takes the time of its live tokens, however many more
            it was compiled for.
        quantises_inputs: Whether XLA quantises the inputs of an int8 weight. On an accelerator, a
            sum for each group of inputs would cost more than the whole matmul in floats.
        least_tokens: A forward pass is padded to at least this many tokens.
        joins_heads: Whether queries, keys and values share one norm and one rotation.
        free_tokens: About how many tokens a forward pass can take before it is bound by compute,
            and not by reading the weights.
        largest_tree: The most draft nodes that are worth having in a tree, at any batch size.
        chunk_size: The tokens in one forward pass of a prefill.
        prompts_at_once: How many short prompts may share such a pass.
        page_size: The positions in a page of the KV cache.
        tokens_for_every_expert: Up to this many tokens, XLA may run every expert instead of
            gathering the chosen ones.
        shares_memory: Whether the host reads a device's arrays at no cost.
        compiles_ahead: Whether an engine compiles all that its requests can need before it starts
            on them. Where compiling takes long, an answer should not pause for it.
    """

    name: str = "xla"
    dtype: str = "bfloat16"

    matmul: Matmul = xla_matmul
    kernel: Kernel | None = None
    normalise: Callable[[Array, norm.Norm], Array] = norm.normalise_in_xla
    normalise_output: Callable[[Array, norm.Norm], Array] | None = None
    split_heads: Callable[..., Any] | None = None
    top_k: TopK = TOP_K_IN_XLA
    allocate: Callable[[Any], Any] = memory.zeros
    is_interrupted: Callable[[Array], Array] | None = None
    attention: str = "xla"
    prefill_attention: str | None = "xla"

    packs_weights: bool = False
    skips_padding: bool = False
    quantises_inputs: bool = False
    least_tokens: int = 1
    joins_heads: bool = False
    free_tokens: int = 200
    largest_tree: int = 63
    chunk_size: int = 512
    prompts_at_once: int = 16
    page_size: int = PAGE_SIZE
    tokens_for_every_expert: int = 512
    shares_memory: bool = False
    compiles_ahead: bool = True

    def __repr__(self) -> str:
        return f"Backend({self.name!r})"

    @property
    def has_free_tokens(self) -> bool:
        """Whether a few dozen tokens cost about as much as one, so that padding does not matter."""
        return self.free_tokens >= 64

    @property
    def has_fast_bfloat16(self) -> bool:
        """Whether XLA's matmuls are faster in bfloat16 than in float32."""
        processor = Path("/proc/cpuinfo")
        is_native = processor.exists() and "avx512_bf16" in processor.read_text()
        return self.dtype == "bfloat16" or is_native

    def max_nodes(self, target_bytes: int, rows: int) -> int:
        """The default limit on a tree whose size is chosen in each round.

        Every row is drafted for, and given room, up to the limit, so a batch shares one allowance.
        On a CPU that costs the same with any target, which a small one can afford less well.
        """
        if self.has_free_tokens:
            return min(max(1024 // rows - 1, 15), self.largest_tree)
        return min(max(max(16, target_bytes >> 23) // rows - 1, 3), self.largest_tree)

    def attention_for_prefill(self, decoding: str) -> str:
        """The implementation of attention for prefill, given the one for decoding."""
        if decoding in KERNELS:  # Only the kernel gives a prompt the same bits in any batch.
            return decoding if self.kernel and not self.kernel.interpreted else "xla"
        return self.prefill_attention or decoding

    def page_size_for(self, attention: str) -> int:
        """The page size. A GPU kernel needs whole key blocks in a page, also in the interpreter."""
        return PAGE_SIZE if attention in KERNELS else self.page_size


XLA = Backend()
# On a GPU, a small operation costs as much as its kernel launch. XLA fuses a norm into one kernel
# only if there are several tokens.
CUDA = Backend(
    name="cuda",
    matmul=gpu_xla_matmul,
    normalise_output=norm.normalise_in_any_order,
    prefill_attention="cudnn",
    least_tokens=2,
    joins_heads=True,
)
XLA_ON_CPU = Backend(
    name="xla on a cpu",
    dtype="float32",
    matmul=cpu_xla_matmul,
    allocate=memory.untouched,
    prefill_attention=None,
    quantises_inputs=True,
    free_tokens=4,
    largest_tree=7,
    chunk_size=32,
    prompts_at_once=1,
    page_size=48,  # as many keys as the C++ kernel takes at a time
    tokens_for_every_expert=0,
    shares_memory=True,
    compiles_ahead=False,
)
CPU_KERNELS = dataclasses.replace(
    XLA_ON_CPU,
    name="cpu kernels",
    normalise=norm.normalise,
    split_heads=heads.split_heads,
    top_k=TOP_K_IN_KERNEL,
    is_interrupted=interrupts.are_pending,
    attention="cpu",
    packs_weights=True,
    skips_padding=True,
    free_tokens=9,
    largest_tree=31,
    chunk_size=64,
    prompts_at_once=4,
)


def backend_for(mesh: Mesh, may_build_kernels: bool = False) -> Backend:
    """The back end for a mesh's devices.

    Args:
        may_build_kernels: Whether the model is large enough to be worth building the C++ kernels
            for. XLA cannot shard a call to one of them, so they are used only on a mesh of one CPU.
    """
    device = mesh.devices.flat[0]
    if device.platform == "cpu":
        has_kernels = may_build_kernels and mesh.size == 1 and library.is_ready()
        return CPU_KERNELS if has_kernels else XLA_ON_CPU
    if device.platform in ("gpu", "cuda"):
        return dataclasses.replace(CUDA, kernel=kernel_for(mesh))
    return XLA


def arithmetic_type(dtype: DTypeLike | None, mesh: Mesh) -> np.dtype:
    if dtype is None:
        dtype = backend_for(mesh).dtype
    for known in (np.dtype(jnp.float32), np.dtype(jnp.bfloat16)):
        if dtype in (known.name, known):
            return known
    raise InputError(f"dtype cannot be {dtype}; use float32 or bfloat16")
