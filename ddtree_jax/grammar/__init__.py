"""Structured output. Give a request one of these as its `constraint`."""

from ddtree_jax.grammar.constraints import Choice, Constraint, JsonSchema, Lark, Regex
from ddtree_jax.grammar.tools import Tools

__all__ = ["Choice", "Constraint", "JsonSchema", "Lark", "Regex", "Tools"]
