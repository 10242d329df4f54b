"""Drafters: the protocol, and a file for each kind. A kind of your own subclasses `Drafter`."""

from ddtree_jax.drafters.config import DrafterConfig
from ddtree_jax.drafters.prediction import Prediction
from ddtree_jax.drafters.protocol import Anchors, Committed, Drafter

__all__ = ["Anchors", "Committed", "Drafter", "DrafterConfig", "Prediction"]
