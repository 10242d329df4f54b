"""Attention of a block of queries over a context and over the block itself."""

from ddtree_jax.pallas.attention import resolve_implementation, tree_attention
from ddtree_jax.pallas.mask import KeyValues, TreeMask, pack_bits

__all__ = ["KeyValues", "TreeMask", "pack_bits", "resolve_implementation", "tree_attention"]
