"""What DFlash2 adds to a drafter: convolutions along the block, and a selector of children."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from ddtree_jax.drafters.dflash.config import DFlashConfig, DFlashSettings
from ddtree_jax.drafters.dflash.model import Caches, DFlash
from ddtree_jax.drafters.protocol import Anchors, Prediction
from ddtree_jax.errors import InputError
from ddtree_jax.layers.layer import Hidden, Layer
from ddtree_jax.layers.linear import Linear
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.targets.target import Target
from ddtree_jax.tree.draft import Draft, Selector

_SIZES = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlash2Config(DFlashConfig):
    name = "dflash2"
    architecture = "DFlash2DraftModel"

    conv_kernel_size: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = {key: getattr(self, key) for key in _SIZES}
        if min(sizes.values()) < 1 or self.selector_top_k > self.vocab_size:
            raise ValueError(f"the sizes {sizes} are out of range")
        if self.hidden_size % self.conv_group_size:
            raise ValueError("conv_group_size does not divide hidden_size")

    @classmethod
    def new_json(cls, target: Target, settings: DFlashSettings) -> dict[str, Any]:
        if settings.vocabulary:
            raise InputError(
                "no checkpoint format can store DFlash2 with drafter.vocabulary; drop that key"
            )
        raw = super().new_json(target, settings)
        raw["dflash_config"] |= {"conv_kernel_size": 2} | {k: vars(settings)[k] for k in _SIZES[1:]}
        return raw

    @classmethod
    def from_json(cls, raw: Mapping[str, Any], **more: Any) -> Self:
        sizes = {key: int(cls.settings_in(raw)[key]) for key in _SIZES}
        return super().from_json(raw, **sizes, **more)


class Convolution(struct.PyTreeNode):
    """A pair of convolutions along the block, one before a sublayer and one after it.

    Their taps depend on the input.

    Attributes:
        deltas: Projects the input to what is added to `base`: a value for each side, tap and group
            of channels.
    """

    base: Float[Array, "2 taps hidden"]
    deltas: Linear

    @classmethod
    def declare(cls, scope: Scope, hidden: int, taps: int, group_size: int) -> "Convolution":
        identity = ((1.0,), *[(0.0,)] * (taps - 1))
        outputs = 2 * taps * (hidden // group_size)
        deltas = Linear.declare(scope / "kernel_projection", outputs, hidden)
        zeros = jax.tree.map(lambda tensor: dataclasses.replace(tensor, fill=0.0), deltas)
        base = scope.tensor("base_kernel", 2, taps, hidden, fill=identity)
        return cls(base, zeros)

    def __call__(self, x: Hidden) -> tuple[Hidden, Callable[[Hidden], Hidden]]:
        """Returns the sublayer's convolved input, and the function that convolves its output."""
        _, taps, hidden = self.base.shape
        # In float32, since a CPU sums the gradients of 16-bit broadcasts one number at a time.
        base = self.base.astype(jnp.float32)
        deltas = self.deltas(x).astype(jnp.float32).reshape(*x.shape[:-1], 2, taps, -1)
        group_size = hidden // deltas.shape[-1]

        def convolve(x: Hidden, side: int) -> Hidden:
            def term(tap: int) -> Hidden:
                kernel = base[side, tap] + jnp.repeat(deltas[..., side, tap, :], group_size, -1)
                return kernel * jnp.pad(x, [(0, 0), (0, 0), (tap, 0), (0, 0)])[:, :, : x.shape[2]]

            return sum(map(term, range(1, taps)), term(0)).astype(x.dtype)

        return convolve(x, 0), lambda output: convolve(output, 1)


class CandidateSelector(struct.PyTreeNode):
    """A module that scores each of a slot's top-k tokens by how well it follows the last token."""

    predecessors: Float[Array, "vocab rank"]
    successors: Float[Array, "vocab rank"]
    projection: Linear

    @classmethod
    def declare(cls, scope: Scope, vocab: int, hidden: int, rank: int) -> "CandidateSelector":
        return cls(
            predecessors=scope.tensor("predecessor_codebook", vocab, rank),
            successors=scope.tensor("successor_codebook", vocab, rank, fill=0.0),
            projection=Linear.declare(scope / "hidden_projection", rank, hidden),
        )

    def __call__(
        self,
        hidden: Float[Array, "*slots hidden"],
        before: Int[Array, "*slots before"],
        candidates: Int[Array, "*slots top_k"],
    ) -> Float[Array, "*slots before top_k"]:
        """What is added to each candidate's logit, for each token that may come before it."""
        left = self.predecessors[before] * self.projection.in_float32(hidden)[..., None, :]
        right = self.successors[candidates].astype(jnp.float32)
        return jnp.einsum("...pr,...cr->...pc", left, right, precision="highest")


class DFlash2(DFlash):
    Config = DFlash2Config
    kind = "dflash2"

    selector: CandidateSelector

    @classmethod
    def declare(cls, config: Any, scope: Scope, **more: Any) -> Self:
        def convolved(index: int, layer: Layer) -> Layer:
            sizes = (config.hidden_size, config.conv_kernel_size, config.conv_group_size)
            around_mixer, around_mlp = (
                Convolution.declare(scope / "layers" / index / name, *sizes)
                for name in ("attention_conv", "mlp_conv")
            )
            return layer.replace(around_mixer=around_mixer, around_mlp=around_mlp)

        sizes = (config.vocab_size, config.hidden_size, config.selector_rank)
        selector = CandidateSelector.declare(scope / "candidate_selector", *sizes)
        plain = super().declare(config, scope, selector=selector, **more)
        return plain.replace(layers=tuple(convolved(*each) for each in enumerate(plain.layers)))

    def read_out(self, target: Target, states: Array, blank: Draft) -> Draft:
        drafts = super().read_out(target, states, blank)
        best, index, _ = drafts.rank(drafts.logits, self.config.selector_top_k)
        tokens = (self.draft_head or self.head(target)).tokens(index)
        before = jnp.roll(tokens, 1, axis=1).at[:, 0].set(drafts.root[:, None])
        scores = best[:, :, None] + self.selector(states, before, tokens)
        return drafts.replace(selector=Selector(tokens, scores))

    def predict(self, target: Target, cache: Caches, anchors: Anchors, path: Array) -> Prediction:
        prediction = super().predict(target, cache, anchors, path)

        def cross_entropy(logits: Array, candidates: Array) -> Array:
            """The selector's loss. It does not train the logits, which choose the candidates."""
            added = self.selector(prediction.hidden, path[..., :-1, None], candidates)[..., 0, :]
            is_true = candidates == path[..., 1:, None]
            return -jnp.where(is_true, jax.nn.log_softmax(logits + added), 0).sum(-1)

        return prediction._replace(candidates=self.config.selector_top_k, own_loss=cross_entropy)
