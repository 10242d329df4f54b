"""A small network, which adds to an option's score what a log-linear model cannot express."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from ddtree_jax.tree.evidence import FEATURES, PATH_FEATURES, Evidence

WIDTH = 32


class Network(struct.PyTreeNode):
    """One hidden layer over an option's `FEATURES` and its path's `PATH_FEATURES`."""

    of_option: Float[Array, "features width"]
    of_path: Float[Array, "path_features width"]
    bias: Float[Array, " width"]
    output: Float[Array, " width"]

    @classmethod
    def shapes(cls) -> dict[str, tuple[int, ...]]:
        inputs = {"of_option": (len(FEATURES), WIDTH), "of_path": (len(PATH_FEATURES), WIDTH)}
        return inputs | {"bias": (WIDTH,), "output": (WIDTH,)}

    def __call__(self, evidence: Evidence) -> Float[Array, "paths options"]:
        shared = (evidence.of_path[..., None] * self.of_path).sum(-2) + self.bias
        own = jnp.einsum("...fo,fw->...ow", evidence.of_options, self.of_option)
        return (jax.nn.relu(own + shared[..., None, :]) * self.output).sum(-1)
