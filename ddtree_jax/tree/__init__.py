"""Draft trees: the record, the shapes and verification. Arrays in, arrays out, one row each."""

from ddtree_jax.tree.draft import Draft, Selector
from ddtree_jax.tree.growth import Children, Frontier, grow
from ddtree_jax.tree.record import Tree
from ddtree_jax.tree.shapes import BestFirst, Chain, Shape, Shortlist
from ddtree_jax.tree.verification import accepted_path

__all__ = [
    "BestFirst",
    "Chain",
    "Children",
    "Draft",
    "Frontier",
    "Selector",
    "Shape",
    "Shortlist",
    "Tree",
    "accepted_path",
    "grow",
]
