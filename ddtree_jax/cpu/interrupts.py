"""Lets another thread end a compiled loop early.

A call of a program costs as much as a quarter of a small model's round, so a server wants long
steps; but whoever arrives or leaves should wait only for the round that is running. JAX's own
callbacks would take the interpreter's lock in each round, and cannot be kept in a stored program.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ddtree_jax.cpu import library


def add(count: int) -> None:
    """Changes the number that are pending in this process."""
    if kernels := library.loaded():
        kernels.ddtree_add_interrupts(count)


def are_pending(turn: Int[Array, ""]) -> Bool[Array, ""]:
    """`turn` is the loop's counter, so that the compiler cannot ask just once."""
    return library.call("interrupted", (), turn, dtype=jnp.bool_)
