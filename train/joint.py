"""The kind that bundled-2.toml trains, to go on from a saved drafter with UBTree's loss."""

from jaxtyping import Array

from ddtree_jax.drafters import Anchors, Prediction
from ddtree_jax.drafters.dflash.dflash2 import DFlash2
from ddtree_jax.drafters.dflash.model import Caches, DFlash
from ddtree_jax.targets.target import Target


class Joint(DFlash2):
    """DFlash2, with one softmax over the sum of its logits and its selector's scores."""

    def predict(self, target: Target, cache: Caches, anchors: Anchors, path: Array) -> Prediction:
        prediction, selector = DFlash.predict(self, target, cache, anchors, path), self.selector
        left = selector.predecessors[path[..., :-1]] * selector.projection(prediction.hidden)
        return prediction._replace(given_path=(left, selector.successors.__getitem__))
