"""Targets, the models whose output is wanted. A family of your own may use these names."""

from ddtree_jax.layers.config import StackConfig, parse_stack, with_defaults
from ddtree_jax.targets.assembly import assemble
from ddtree_jax.targets.target import Target

__all__ = ["StackConfig", "Target", "assemble", "parse_stack", "with_defaults"]
