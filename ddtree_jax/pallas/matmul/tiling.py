"""How a matmul is shared among thread blocks."""

from typing import NamedTuple

from ddtree_jax.pallas.gpus import Gpu
from ddtree_jax.pallas.matmul.formats import SCALE_BYTES, STEP_BYTES, Format
from ddtree_jax.pallas.tiling import ceil_div

PANEL = 128
"""How many outputs one thread block computes."""
WARPGROUPS = 2
"""How many of its warpgroups compute. One more loads."""
TILES = (16, 32, 64, 128)
"""The numbers of tokens that a thread block can take."""

_MOST_SPLITS, _MOST_STAGES = 8, 6  # A cluster may have up to eight thread blocks.
_RESERVED_BYTES = 22 * 1024  # for the epilogue's buffers, the norm's weight, barriers and alignment
# Estimates: starting and ending a thread block, as steps; and the share of the multiprocessors
# that clusters of three or more can fill.
_OVERHEAD_STEPS, _FILLED_BY_CLUSTERS = 12, 0.9
# By compute capability: the share of the multiprocessors that it takes to saturate memory.
_SATURATING = {9: 0.7, 10: 0.75, 12: 0.35}


class Tiling(NamedTuple):
    """How the matmul kernel divides its work.

    Attributes:
        tokens: How many tokens one thread block takes.
        splits: How many thread blocks, which form a cluster, share the inputs of one panel.
        stages: How many steps the ring buffer holds.
        instruction: `wgmma` for Hopper, `tcgen05` for a B200, or else `mma`.
    """

    tokens: int
    splits: int
    stages: int
    instruction: str

    def stage_bytes(self, format: Format) -> int:
        row = STEP_BYTES + SCALE_BYTES * bool(format.scale_steps)
        return PANEL * row + 2 * self.tokens * format.step


def for_matrix(format: Format, tokens: int, outputs: int, inputs: int, gpu: Gpu) -> Tiling:
    """The tiling for one matrix. Where the sums are split does not depend on `tokens`."""
    panels, steps = ceil_div(outputs, PANEL), inputs // format.step

    def duration(splits: int) -> float:
        at_once = int(gpu.multiprocessors * (_FILLED_BY_CLUSTERS if splits > 2 else 1)) // splits
        waves, rest = divmod(panels, max(at_once, 1))
        last = max(rest * splits, _SATURATING[gpu.major] * gpu.multiprocessors) if rest else 0
        return (waves * at_once * splits + last) * (ceil_div(steps, splits) + _OVERHEAD_STEPS)

    most = min(_MOST_SPLITS, steps, gpu.multiprocessors)
    return _fitted(format, tokens, min(range(1, most + 1), key=duration), gpu)


def for_stack(format: Format, tokens: int, gpu: Gpu) -> Tiling:
    """The tiling for a stack of experts. No sum is split, since several experts fill the GPU."""
    return _fitted(format, tokens, 1, gpu)


def _fitted(format: Format, tokens: int, splits: int, gpu: Gpu) -> Tiling:
    """The tiling whose tile covers `tokens`, or the largest that leaves room for two stages."""
    instruction = {9: "wgmma", 10: "tcgen05"}.get(gpu.major, "mma")
    for size in reversed(TILES[:-1] if instruction == "mma" else TILES):
        tiling = Tiling(size, splits, _MOST_STAGES, instruction)
        room = (gpu.shared_bytes - _RESERVED_BYTES) // tiling.stage_bytes(format)
        if room >= 2 and size < 2 * tokens:
            break
    # With tensor memory the warpgroups take the steps in turn, so each needs stages of its own.
    room -= room % WARPGROUPS if instruction == "tcgen05" else 0
    return tiling._replace(stages=min(_MOST_STAGES, room))
