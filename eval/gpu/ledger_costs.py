"""A round's costs: counts from its kernel launches, and an estimate of its time."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ddtree_jax.pallas.tiling import NEAR
from eval.gpu.ledger_hlo import Launch, Read


class Rates(NamedTuple):
    """NVIDIA's peak figures: bytes a second from memory, and dense bfloat16 FLOP/s."""

    memory: float
    arithmetic: float


RATES = {
    "H100": Rates(3.35e12, 989e12),
    "B200": Rates(8.0e12, 2250e12),
    "RTX_PRO_6000": Rates(1.79e12, 500e12),
}

# Assumptions. The shares are of the peaks above.
_MEMORY_SHARE, _MATMUL_SHARE, _ATTENTION_SHARE = 0.85, 0.65, 0.45
_L2_BYTES, _L2_RATE = 24 * 2**20, 5.5e12  # for what one launch leaves to the next
_LAUNCH_SECONDS, _WAIT_SECONDS = 2e-6, 25e-6


class Load(NamedTuple):
    """The sizes that are known only at run time, and so are not in the compiled program.

    Attributes:
        context, capacity: The KV cache's filled slots, and all of its slots.
        experts: The number of experts in a layer; 0 for a dense model.
        chosen: The fraction of the experts that some token chooses.
    """

    context: int
    capacity: int
    experts: int = 0
    chosen: float = 1.0


@dataclasses.dataclass(frozen=True)
class Costs:
    """The costs of one round. `seconds` is an estimate, and the rest are counts."""

    launches: float = 0
    read: float = 0
    written: float = 0
    sorts: float = 0
    copies: float = 0
    waits: float = 0
    graphs: float = 0
    seconds: float = 0

    def _with(self, other: "Costs", join: Callable[[float, float], float]) -> "Costs":
        return Costs(*map(join, dataclasses.astuple(self), dataclasses.astuple(other)))

    def __add__(self, other: "Costs") -> "Costs":
        return self._with(other, operator.add)

    def __sub__(self, other: "Costs") -> "Costs":
        return self._with(other, operator.sub)

    def __mul__(self, factor: float) -> "Costs":
        return Costs(*(value * factor for value in dataclasses.astuple(self)))


def _is_attention(launch: Launch) -> bool:
    return "tree_attention_sm" in launch.origin and any(read.held for read in launch.reads)


def _is_our_matmul(launch: Launch) -> bool:
    return launch.kind == "kernel" and "/matmul_" in launch.origin


def _bytes_read(launch: Launch, read: Read, load: Load) -> float:
    if launch.kind == "kernel" and read.held:
        if _is_attention(launch):
            return read.bytes * load.context / load.capacity
        if "tree_attention_merge" in launch.origin:
            return read.bytes * NEAR / load.capacity
        if read.array.shape[0] == load.experts:
            return read.bytes * load.chosen
    return read.bytes


def _arithmetic_seconds(launch: Launch, load: Load, rates: Rates) -> float:
    flops, share = launch.flops, _MATMUL_SHARE
    if _is_attention(launch):
        flops, share = 4 * math.prod(launch.signature[0].shape) * load.context, _ATTENTION_SHARE
    elif _is_our_matmul(launch):
        inputs, weights = (read.array for read in launch.reads[:2])
        flops = 2 * math.prod(inputs.shape) * weights.shape[-2]
    return flops / (share * rates.arithmetic)


def costs_of(launch: Launch, load: Load, rates: Rates) -> Costs:
    """A launch's costs. Its time is an overhead plus the longer of memory and compute time."""
    if launch.kind == "wait":
        return Costs(waits=1, seconds=_WAIT_SECONDS) * launch.times
    reads = [(_bytes_read(launch, read, load), read.held) for read in launch.reads]
    if _is_our_matmul(launch):  # It reads back the parts of its sums, which follow its output.
        reads.append((launch.written - launch.signature[1].bytes, False))
    memory = _MEMORY_SHARE * rates.memory
    moving = sum(
        size / (memory if held or size > _L2_BYTES else max(memory, _L2_RATE))
        for size, held in (*reads, (launch.written, False))
    )
    once = Costs(
        launches=1,
        read=sum(size for size, _ in reads),
        written=launch.written,
        sorts=launch.kind == "sort",
        copies=launch.is_copy,
        seconds=_LAUNCH_SECONDS + max(moving, _arithmetic_seconds(launch, load, rates)),
    )
    return once * launch.times


def total(launches: Iterable[Launch], load: Load, rates: Rates) -> Costs:
    """The sum of the launches' costs, plus one wait for the host: the loop's own end test."""
    return sum((costs_of(launch, load, rates) for launch in launches), Costs(seconds=_WAIT_SECONDS))
