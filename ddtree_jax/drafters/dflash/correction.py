"""What DSpark and Domino share: DFlash's logits, plus a low-rank term that depends on the path."""

import dataclasses
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ddtree_jax.drafters.dflash.config import DFlashConfig
from ddtree_jax.drafters.dflash.model import Caches, DFlash
from ddtree_jax.drafters.protocol import Anchors, Prediction
from ddtree_jax.errors import InputError
from ddtree_jax.layers.head import Head
from ddtree_jax.layers.linear import Linear
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.layers.weights.weight import Weight
from ddtree_jax.targets.target import Target
from ddtree_jax.tree.draft import Draft, PathScorer

Memory = Float[Array, "*paths memory"]
Code = Float[Array, "*paths rank"]


class Reader(struct.PyTreeNode):
    """A module that reads a path a token at a time, to correct the next slot's logits."""

    @property
    def memory_size(self) -> int:
        """The size of the recurrent state, which is 0 if only a path's last token matters."""
        return 0

    def __call__(
        self,
        memory: Memory,
        token: Int[Array, " *paths"],
        hidden: Float[Array, "*paths hidden"],
        slot: int | Array,
    ) -> tuple[Memory, Code]:
        """Reads `token`, and returns the new recurrent state and the low-rank correction.

        `hidden` is the drafter's state in the `slot` that follows `token`.
        """
        raise NotImplementedError


class CorrectedHead(Head):
    """A head that carries a `correction` along, so that `take` restricts both alike.

    Calling it gives the uncorrected logits.

    Attributes:
        correction: Projects a reader's low-rank code to the term that is added to each logit.
    """

    correction: Linear = struct.field(kw_only=True)

    def take(self, index: Int[Array, " kept"]) -> Self:
        return super().take(index).replace(correction=self.correction.take(index))


class Corrections(PathScorer):
    """The path scorer that adds a reader's correction to a slot's logits.

    Nodes keep no recurrent state. A path is short, so reading it again costs little beside the
    head's matmul.
    """

    whole_vocabulary = True

    hidden: Float[Array, "slots hidden"]

    def __call__(self, draft: Draft, slot: int | Array, paths: Array) -> tuple[Array, Array]:
        reader, correction = draft.weights
        hidden, paths = jnp.asarray(self.hidden), jnp.maximum(paths, 0)

        def read(at: int | Array, memory: Memory) -> Any:
            state = jnp.broadcast_to(hidden[at], (len(paths), hidden.shape[-1]))
            return reader(memory, paths[:, paths.shape[1] - 1 - slot + at], state, at)

        memory = jnp.zeros((len(paths), reader.memory_size), hidden.dtype)
        if reader.memory_size:
            memory = lax.fori_loop(0, slot, lambda at, memory: read(at, memory)[0], memory)
        logits = draft.logits[slot] + correction.in_float32(read(slot, memory)[1])
        tokens = jnp.arange(correction.outputs) if draft.vocabulary is None else draft.vocabulary
        return tokens, logits


class _SideBySide(Weight):
    """Two matrices that act as one, concatenated along their inputs.

    They are kept apart so that no gradient is computed for the one that is not trained.
    """

    left: Weight
    right: Weight

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.left.shape[0], self.left.shape[1] + self.right.shape[1])

    def matrix(self, dtype: DTypeLike) -> Array:
        return jnp.hstack([self.left.matrix(dtype), self.right.matrix(dtype)])

    def multiply(self, x: Array) -> Array:
        left, right = jnp.split(x, [self.left.shape[1]], axis=-1)
        return self.left.multiply(left) + self.right.multiply(right)

    def take(self, outputs: Array) -> Weight:
        return _SideBySide(self.left.take(outputs), self.right.take(outputs))

    def span(self, first: Array | int, size: int) -> Weight:
        return _SideBySide(self.left.span(first, size), self.right.span(first, size))


def declare_correction(scope: Scope, config: DFlashConfig, rank: int) -> Linear:
    """Declares the correction with weights of zero, so that a new drafter starts as DFlash."""
    if config.logit_scale != 1 or config.logit_cap:
        raise InputError(
            f"the {config.name} drafter sets output_multiplier or final_logit_softcapping, which "
            "is not supported with a head that depends on the path; use one without"
        )
    linear = Linear.declare(scope, config.draft_vocab_size, rank, split=0)
    zeros: Linear = jax.tree.map(lambda tensor: dataclasses.replace(tensor, fill=0.0), linear)
    return zeros


def stored_under(scope: Scope, tensor: str, *names: str) -> Scope:
    """The scope of whichever of a module's `names` the checkpoint uses, or else of the first."""
    scopes = [scope / name if name else scope for name in names]
    return next((each for each in scopes if each.stored_shape(tensor)), scopes[0])


class Corrected(DFlash):
    """A DFlash drafter whose logits are corrected for the path. With no `reader` it is DFlash."""

    reader: Any
    correction: Linear | None

    def reader_for(self, target: Target) -> Reader:
        return cast(Reader, self.reader)

    def head(self, target: Target) -> Head:
        plain = super().head(target)
        if self.correction is None:
            return plain
        return CorrectedHead(**vars(plain), correction=self.correction)

    def read_out(self, target: Target, states: Array, blank: Draft) -> Draft:
        drafts, head = super().read_out(target, states, blank), self.draft_head or self.head(target)
        if not isinstance(head, CorrectedHead):
            return drafts
        weights = (self.reader_for(target), head.correction)
        return drafts.replace(selector=Corrections(states), weights=weights)

    def predict(self, target: Target, cache: Caches, anchors: Anchors, path: Array) -> Prediction:
        hidden, head = self.states(target, cache, anchors), super().head(target)
        plain = Prediction(hidden, head)
        if self.correction is None:
            return plain
        reader, before, slots = self.reader_for(target), path[..., :-1], jnp.arange(anchors.slots)
        memory = jnp.zeros((*anchors.root.shape, reader.memory_size), hidden.dtype)
        if reader.memory_size:
            each = (jnp.moveaxis(before, 2, 0), jnp.moveaxis(hidden, 2, 0), slots)
            codes = jnp.moveaxis(lax.scan(lambda m, x: reader(m, *x), memory, each)[1], 0, 2)
        else:
            codes = reader(memory, before, hidden, slots)[1]
        both = _SideBySide(head.linear.weight, self.correction.weight)
        wide = head.replace(linear=head.linear.replace(weight=both))
        return Prediction(jnp.concatenate([hidden, codes], axis=-1), wide, uncorrected=plain)
