"""Structured output. Give a request one of these as its `constraint`.

llguidance is imported inside the functions that use it, so that unconstrained decoding runs on a
machine without it.
"""

from ddtree_jax.grammar.constraints import Choice, Constraint, JsonSchema, Lark, Regex
from ddtree_jax.grammar.tools import Tools

__all__ = ["Choice", "Constraint", "JsonSchema", "Lark", "Regex", "Tools"]
