"""The drafter protocol: all that the round, the engine, replay and training know of a drafter."""

import dataclasses
import inspect
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ddtree_jax.drafters.config import DrafterConfig, Metadata, is_built_in
from ddtree_jax.errors import InputError
from ddtree_jax.files.code import source_digest
from ddtree_jax.files.storage import digest
from ddtree_jax.layers.cache import AcceptedPath, ByPosition
from ddtree_jax.layers.head import Head
from ddtree_jax.layers.names import Names
from ddtree_jax.layers.skeleton import Scope, static
from ddtree_jax.ops.flat import Flat
from ddtree_jax.ops.mesh import DATA, constrain, replicate
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import Draft
from ddtree_jax.tree.noise import Noise

States = Any
"""An array, or a flat dict of arrays, whose leading axes are `[rows, anchors, slots]`."""


class Committed(struct.PyTreeNode):
    """Tokens that have just been committed, with the target's features at each.

    In each row, the first `count` tokens join the sequence from the position `start` on.

    Attributes:
        features: The outputs of the drafter's feature layers at those tokens.
        text_start: Where each token's sequence begins. It is 0, except in training's packed rows.
        following: The token after each token. After the last one comes the next root.
        flat: In decoding, a layout of just the first `count` tokens of each row. A drafter that
            treats each token alone can use it to skip the others.
    """

    tokens: Int[Array, "rows tokens"]
    features: Float[Array, "rows tokens layers hidden"]
    start: Int[Array, " rows"]
    count: Int[Array, " rows"]
    text_start: Int[Array, "rows tokens"]
    following: Int[Array, "rows tokens"]
    flat: Flat | None = None

    @property
    def path(self) -> AcceptedPath:
        """The same tokens as a path, which is what a cache's `commit` takes."""
        return AcceptedPath.chain(self.tokens.shape[1], self.count, self.start)

    @property
    def positions(self) -> Int[Array, "rows tokens"]:
        return self.start[:, None] + self.path.nodes


class Anchors(struct.PyTreeNode):
    """The positions to draft from: one in each row in decoding, many in training and replay.

    A draft may read the cache from `text_start` up to but not including `position`. In training and
    replay, the cache beyond that holds the tokens that are to be predicted.

    Attributes:
        root: The token at `position`. The target has chosen it, but has not yet run on it.
        slots: How many drafts after the root are wanted. A drafter may return more.
        noise, generated: The rows' sampling noise, which is None if no row samples; and how many
            tokens each completion has, the root included. With them, a drafter that chooses paths
            itself can follow what the target will sample.
        floor: As in `Draft`, for a drafter whose search can stop early.
    """

    root: Int[Array, "rows anchors"]
    position: Int[Array, "rows anchors"]
    text_start: Int[Array, "rows anchors"]
    slots: int = static()
    noise: Noise | None = None
    generated: Int[Array, "rows anchors"] | None = None
    floor: Float[Array, "rows anchors"] | None = None


class Prediction(NamedTuple):
    """A drafter's outputs for training. Each slot's logits are `head(hidden)`.

    Attributes:
        own_loss: A term that is added to any loss. It is given the logits and the ids of each
            slot's top `candidates` tokens, through which no gradient flows.
        given_path: A vector for each slot, and a function from token ids to vectors. Their dot
            products are added to the logits before the loss is computed.
        uncorrected: The prediction before the path is taken into account. `loss.curriculum` starts
            with it.
        confidence: The logit of the drafter's own estimate that a slot's draft is accepted. Its
            cross-entropy with the true probability is added to any loss.
    """

    hidden: Float[Array, "rows anchors slots hidden"]
    head: Head
    candidates: int = 1
    own_loss: Callable[[Array, Array], Float[Array, "rows anchors slots"]] | None = None
    given_path: tuple[Float[Array, "rows anchors slots rank"], Callable[[Array], Array]] | None = (
        None
    )
    uncorrected: "Prediction | None" = None
    confidence: Float[Array, "rows anchors slots"] | None = None


class Suspect(NamedTuple):
    """A usual mistake in a drafter's config, and the drafter as it would be without it."""

    cause: str
    cure: str
    mended: "Drafter"


class Drafter(struct.PyTreeNode, repr=False):
    """The base class of drafters. A kind of drafter is a subclass whose fields are its weights.

    A subclass defines `declare` and `__call__`. The other methods have defaults that suit a drafter
    which reads the target's features, and whose states the target's head turns into logits.

    Attributes:
        Config: The class of `config`.
        kind: Its name in a checkpoint; the class's by default.
        frozen: The fields that training does not update. Any field that holds integers must be
            among them.
        exact: Whether the engine and replay must use its weights as they are. Otherwise they
            quantise them to int8 where a kernel makes that faster, which cannot change the output.
        draft_head: If set, `read_out` uses it in the place of `head`.
        rematerialise: Whether to recompute its layers in the backward pass, to save memory.
    """

    Config: ClassVar[type[DrafterConfig]] = DrafterConfig
    kind: ClassVar[str]
    frozen: ClassVar[tuple[str, ...]] = ()

    _: dataclasses.KW_ONLY
    config: Any = static(default=None)
    metadata: Metadata = static(default=Metadata())
    names: Names = static(default=None)
    shorter_block: int | None = static(default=None)
    exact: bool = static(default=False)
    rematerialise: bool = static(default=False)
    draft_head: Head | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        if taken := [name for name in inspect.get_annotations(cls) if name in _methods()]:
            raise InputError(f"{cls.__name__}.{taken[0]} would hide a method; rename that field")
        super().__init_subclass__(repr=False, **options)
        cls.kind = vars(cls).get("kind", cls.__name__)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(block of {self.depth + 1})"

    # What it computes.

    @classmethod
    def declare(cls, config: Any, scope: Scope) -> Self:
        """The drafter's skeleton: an instance with a declaration in the place of each weight."""
        raise InputError(f"the drafter {cls.kind} has no weights declared; define its `declare`")

    def empty_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> Any:
        """An empty store for the committed tokens: a `Cache`, or any pytree of them."""
        sizes = (len(self.config.feature_layers), self.config.hidden_size)
        return ByPosition.empty(rows, capacity, *sizes, dtype=dtype)

    def commit(self, target: Target, cache: Any, committed: Committed) -> Any:
        """The cache with the committed tokens added."""
        return cache.commit(committed.features, committed.path)

    def __call__(self, target: Target, cache: Any, anchors: Anchors) -> States:
        """The drafter's states at each anchor, which are also what a recording stores.

        Slot `s` predicts the token `s + 1` places after the root.
        """
        raise InputError(f"the drafter {self.kind} computes nothing; define its `__call__`")

    def head(self, target: Target) -> Head:
        return target.output_head

    def read_out(self, target: Target, states: States, blank: Draft) -> Draft:
        """Fills in each row's draft from one anchor's states, of shape `[rows, slots, ...]`."""
        head = self.draft_head or self.head(target)
        vocabulary = head.vocabulary
        if vocabulary is not None:
            vocabulary = jnp.broadcast_to(vocabulary, (len(states), head.size))
        logits = constrain(head(states), target.mesh, DATA)
        top_k = target.backend.top_k.with_log_total
        return blank.replace(logits=logits, vocabulary=vocabulary, rank=top_k)

    def predict(
        self,
        target: Target,
        cache: Any,
        anchors: Anchors,
        path: Int[Array, "rows anchors slots_plus_1"],
    ) -> Prediction:
        """The outputs that training computes its loss from.

        `path` holds the root and then the true tokens. Slot `s` may read its entries 0 to `s`.
        """
        return Prediction(self.states(target, cache, anchors), self.head(target))

    # How it is initialised, stored and diagnosed.

    def started(self, target: Target, counts: np.ndarray) -> Self:
        """Adjusts new random weights, given how often each token occurs in the corpus."""
        return self

    def scale_features(self, scale: Float[Array, " inputs"]) -> Self:
        """The drafter whose output on `features` equals this one's on `features * scale`.

        Training uses it to give all channels the same magnitude. A kind that does not need that
        keeps this default.
        """
        return self

    def for_decoding(self, target: Target) -> "Drafter":
        """The drafter that a run evaluates and saves, if its kind is trained in another form."""
        return self

    @classmethod
    def recognises(cls, raw: Mapping[str, Any]) -> bool:
        """Whether this kind reads a config.json from another program, which names no kind."""
        return False

    def tensors(self) -> dict[str, Any]:
        """The tensors of its checkpoint, by name."""
        return self.names.published(self.replace(draft_head=None))

    def model_card(self, target: str) -> tuple[str, str]:
        """For its model card: a phrase that says what it is, and the commands that use it."""
        command = ["ddtree", "generate", "Hello", "--target", target, "--drafter", "DRAFTER"]
        if not is_built_in(type(self)):
            command += ["--drafter-kind", f"FILE.py:{type(self).__name__}"]
        return f"{self.kind} drafter", shlex.join(command)

    def suspects(self, target: Target) -> list[Suspect]:
        """Variants of the drafter that each fix one usual mistake in a config, for diagnosis."""
        return []

    # What the rest of the package calls. No kind needs to override these.

    @property
    def depth(self) -> int:
        """The most drafts on one path."""
        return int(self.shorter_block or self.config.block_size) - 1

    def states(self, target: Target, cache: Any, anchors: Anchors) -> States:
        """The result of `__call__`, checked and cut to the slots that `anchors` asks for."""

        def wanted(x: Array) -> Array:
            if x.ndim < 3 or x.shape[:2] != anchors.root.shape or x.shape[2] < anchors.slots:
                raise InputError(
                    f"the drafter {self.kind} returned states of shape {x.shape}; they must start "
                    f"with rows, anchors and slots, here {(*anchors.root.shape, anchors.slots)}"
                )
            return x[:, :, : anchors.slots]

        if window := self.metadata.window:
            start = jnp.maximum(anchors.text_start, anchors.position - window)
            anchors = anchors.replace(text_start=start)
        return jax.tree.map(wanted, self(target, cache, anchors))

    def propose(self, target: Target, cache: Any, anchors: Anchors, blank: Draft) -> Draft:
        """Each row's draft, given one anchor in each row."""
        states = jax.tree.map(lambda x: x[:, 0], self.states(target, cache, anchors))
        return self.read_out(target, states, blank)

    def cache_of(
        self,
        target: Target,
        tokens: Int[Array, "rows length"],
        features: Float[Array, "rows length layers hidden"],
        text_start: Int[Array, "rows length"] | int = 0,
    ) -> Any:
        """The cache after committing whole rows, so that all their anchors can draft at once."""
        rows, length = tokens.shape
        start, text_start = jnp.zeros(rows, jnp.int32), jnp.broadcast_to(text_start, tokens.shape)
        following = jnp.roll(tokens, -1, axis=1)
        committed = Committed(tokens, features, start, start + length, text_start, following)
        return self.commit(target, self.empty_cache(rows, length, features.dtype), committed)

    def astype(self, dtype: DTypeLike) -> Self:
        converted: Self = jax.tree.map(
            lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, self
        )
        return converted

    def with_block_size(self, block_size: int) -> Self:
        """The same drafter with a shorter block."""
        if not 2 <= block_size <= self.depth + 1:
            raise InputError(
                f"a block size of {block_size} does not suit this drafter; use 2 to "
                f"{self.depth + 1}, the size that it was trained with"
            )
        return self.replace(shorter_block=block_size)

    def restricted(self, target: Target, tokens: Sequence[int]) -> Self:
        """The same drafter, proposing only `tokens`. A reduced vocabulary is left as it is."""
        head = self.head(target)
        if head.vocabulary is not None:
            return self
        ids: Any = replicate(np.array(tokens, np.int32), target.mesh)
        return self.replace(draft_head=head.take(ids))

    def identity(self) -> str:
        """A digest of its kind, its settings and every weight, and of a user's own code."""
        weights = self.names.checksums(self.replace(draft_head=None))
        settings = (
            self.kind,
            self.depth,
            self.config.identity() | self.config.added_in(self.config),
        )
        window = [self.metadata.window] if self.metadata.window else []
        return digest([settings, source_digest(type(self)), weights, *window])


def _methods() -> list[str]:
    return [n for n, x in vars(Drafter).items() if isinstance(x, property) or inspect.isroutine(x)]
