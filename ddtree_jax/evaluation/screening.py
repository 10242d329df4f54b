"""A quick score for many variants of one drafter: how likely it finds the target's answers.

It is far more sensitive than acceptance, and cheap, since it takes few anchors and a softmax over
only the tokens that occur.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ddtree_jax.decode.reply import Reply
from ddtree_jax.models.drafter import Drafter
from ddtree_jax.models.drafter_config import DrafterConfig
from ddtree_jax.models.mesh import constrain
from ddtree_jax.models.target import Target

_ANCHORS = 24
_SLOTS = 3


@jax.jit
def _likelihood(
    target: Target,
    drafter: Drafter,
    mask_id: Int[Array, ""],
    features: Float[Array, "length layers hidden"],
    tokens: Int[Array, " length"],
    anchors: Int[Array, " anchors"],
    words: Int[Array, " words"],
) -> Float[Array, " anchors"]:
    # With a table of just the mask and the roots, one program serves every mask id.
    table = (drafter.embedding or target.embedding).take(jnp.append(mask_id, tokens[anchors]))
    roots = jnp.arange(1, len(anchors) + 1)[None]
    context = drafter.encode(features[None], jnp.arange(len(tokens))[None])
    hidden = drafter.replace(embedding=table)(target, context, roots, anchors[None], 0 * roots)
    hidden = hidden[:, :, :_SLOTS]
    ids = drafter.vocabulary
    if ids is None:
        ids, drafter = words, drafter.replace(head=(drafter.head or target.output_head).take(words))
    log_probs = jax.nn.log_softmax(drafter.logits(target, hidden)[0])
    labels = tokens.take(
        anchors[:, None] + 1 + jnp.arange(hidden.shape[2]), mode="fill", fill_value=-1
    )
    return constrain(jnp.where(ids == labels[..., None], log_probs, 0).sum((1, 2)), target.mesh)


class Screen:
    """Scores configs on replies that carry the features of `layers`."""

    def __init__(
        self, target: Target, drafter: Drafter, replies: Sequence[Reply], layers: Sequence[int]
    ) -> None:
        self._target, self._drafter, self._layers = target, drafter, list(layers)
        self._replies = [reply for reply in replies if len(reply.token_ids) > 1]
        rows = [reply.prompt_ids + reply.token_ids for reply in self._replies]
        self._words = np.unique(np.concatenate(rows)).astype(np.int32)
        self._length = max(map(len, rows))

    def features(self, reply: Reply, config: DrafterConfig) -> np.ndarray:
        assert reply.features is not None
        return reply.features[:, [self._layers.index(layer) for layer in config.feature_layers]]

    def __call__(self, config: DrafterConfig) -> Float[np.ndarray, " anchors"]:
        shared = dataclasses.replace(config, mask_id=0, feature_layers=())
        drafter, scores = self._drafter.replace(config=shared), []
        for reply in self._replies:
            ids, features = reply.prompt_ids + reply.token_ids, self.features(reply, config)
            tokens = np.array(ids + [-1] * (self._length - len(ids)), np.int32)
            features = np.pad(features, [(0, self._length - len(features)), (0, 0), (0, 0)])
            anchors = np.linspace(len(reply.prompt_ids), len(ids) - 2, _ANCHORS).astype(np.int32)
            inputs = (np.int32(config.mask_id), features, tokens, anchors, self._words)
            score = np.asarray(_likelihood(self._target, drafter, *inputs))
            scores.append(score[np.unique(anchors, return_index=True)[1]])
        return np.concatenate(scores)
