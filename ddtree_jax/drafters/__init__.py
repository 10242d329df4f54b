"""Drafters: the protocol, and a file for each kind. A kind of your own subclasses one of them."""

from ddtree_jax.drafters.config import DrafterConfig
from ddtree_jax.drafters.dflash.dflash2 import DFlash2
from ddtree_jax.drafters.dflash.domino import Domino
from ddtree_jax.drafters.dflash.dspark import DSpark
from ddtree_jax.drafters.dflash.model import DFlash
from ddtree_jax.drafters.protocol import Anchors, Committed, Drafter, Prediction
from ddtree_jax.drafters.stepwise.eagle3 import Eagle3

__all__ = [
    "Anchors",
    "Committed",
    "DFlash",
    "DFlash2",
    "DSpark",
    "Domino",
    "Drafter",
    "DrafterConfig",
    "Eagle3",
    "Prediction",
]
