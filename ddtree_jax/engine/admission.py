"""How large the batch should be, and which waiting prompts are read together."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ddtree_jax.decode.state import capacity_for
from ddtree_jax.ops.platform import Platform

# With no other reason to copy the caches, they shrink only if they are this much too large.
_SLACK = 4


class Size(NamedTuple):
    rows: int
    capacity: int


def batch_size_for(
    live: Sequence[int],
    next_up: Sequence[int],
    largest_waiting: int,
    now: Size,
    rows_for: Callable[[int], int],
    fits: Callable[[Size], bool],
) -> tuple[Size, int]:
    """The size, and how many of `next_up` it has memory for. They are admitted in their order.

    Args:
        live, next_up: The most tokens of each running request, and of each that a row is free for.
        largest_waiting: A capacity for the whole queue, which spares compiling for several.
    """
    longest = list(itertools.accumulate([max(live, default=1), *next_up], max))
    for count in range(len(next_up), -1, -1):
        rows, needed = rows_for(len(live) + count), capacity_for(longest[count])
        if count == 0 and rows == now.rows and now.capacity < _SLACK * needed:
            break
        for capacity in (max(needed, largest_waiting), needed):
            if fits(Size(rows, capacity)):
                return Size(rows, capacity), count
    return now, 0


def chunk_for(rows: int, platform: Platform) -> int:
    return min(platform.chunk_size, platform.prompt_tokens // rows)


def read_together(unread: Sequence[int], most: int, platform: Platform) -> list[int]:
    """The first prompt, and those of like length with which a token is read soonest.

    Their number is a power of four, so that few programs are compiled.
    """

    def time_for_a_token(group: Sequence[int]) -> float:
        chunk = chunk_for(len(group), platform)
        passes = -(-max(unread[n] for n in group) // chunk)
        return passes * (len(group) * chunk + platform.free_tokens) / sum(unread[n] for n in group)

    alike = sorted(range(len(unread)), key=lambda n: abs(unread[n] - unread[0]))
    most = min(most, len(unread), platform.prompts_at_once)
    return min((alike[: 4**n] for n in range((most.bit_length() + 1) // 2)), key=time_for_a_token)
