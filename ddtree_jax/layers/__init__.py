"""The layers that targets and drafters are made of. Your own may use these names."""

from ddtree_jax.layers.attention import Attention
from ddtree_jax.layers.cache import ByPosition, Cache
from ddtree_jax.layers.experts import Experts, declare_experts
from ddtree_jax.layers.head import Head, Logits
from ddtree_jax.layers.layer import Layer, Mlp
from ddtree_jax.layers.linear import Linear, Projections
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.rope import Rope
from ddtree_jax.layers.routing import Router, declare_scorer
from ddtree_jax.layers.skeleton import Scope

__all__ = [
    "Attention",
    "ByPosition",
    "Cache",
    "Experts",
    "Head",
    "Layer",
    "Linear",
    "Logits",
    "Mlp",
    "Projections",
    "RmsNorm",
    "Rope",
    "Router",
    "Scope",
    "declare_experts",
    "declare_scorer",
]
