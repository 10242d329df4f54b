"""One step of training, as a pure function."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ddtree_jax.models.drafter import Drafter
from ddtree_jax.models.target import Target
from ddtree_jax.training.batches import Batch
from ddtree_jax.training.features import compute_features, training_layers
from ddtree_jax.training.losses import Decayed, Head, Loss, Scores, score_slots


@dataclasses.dataclass(frozen=True)
class Objective:
    """What a step computes, and how. Static under `jit`.

    Attributes:
        temperature: Of the target's distribution, for losses that distil it.
        dtype: Of the arithmetic; the weights stay float32.
        accumulate: The batch's rows are taken in this many parts, one after another.
        rematerialise: Computes each layer again for the gradient, to save memory.
    """

    loss: Loss = dataclasses.field(default_factory=Decayed)
    temperature: float = 1.0
    dtype: str = "float32"
    accumulate: int = 1
    rematerialise: bool = False


class TrainState(struct.PyTreeNode):
    """A drafter in training.

    Attributes:
        weights: With `fuse` as it would be for features divided by `feature_scale`. The target's
            channels differ in size a thousandfold, which no single learning rate suits.
        frozen: The drafter's own embedding, head and offsets, which are not trained.
    """

    weights: Drafter
    feature_scale: Float[Array, " inputs"]
    frozen: dict[str, Any]
    optimiser_state: Any

    @classmethod
    def create(
        cls,
        drafter: Drafter,
        optimiser: optax.GradientTransformation,
        feature_scale: Float[Array, " inputs"] | None = None,
    ) -> "TrainState":
        scale = jnp.ones(drafter.fuse.weight.shape[1]) if feature_scale is None else feature_scale
        frozen = {name: getattr(drafter, name) for name in ("embedding", "head", "offsets")}
        trained = drafter.replace(**dict.fromkeys(frozen)).astype(jnp.float32)
        weights = scale_inputs(trained, scale)
        # Copied, since donating the state must not delete the caller's drafter.
        weights, frozen = jax.tree.map(jnp.copy, (weights, frozen))
        return cls(weights, scale, frozen, optimiser.init(weights))

    @property
    def drafter(self) -> Drafter:
        """Ready to decode with or to save."""
        return scale_inputs(self.weights, 1 / self.feature_scale).replace(**self.frozen)


def scale_inputs(drafter: Drafter, scale: Float[Array, " inputs"]) -> Drafter:
    return drafter.replace(
        fuse=drafter.fuse.replace(weight=drafter.fuse.matrix(jnp.float32) * scale)
    )


class Metrics(NamedTuple):
    """Of one step. If it was not `finite`, the state has not changed."""

    loss: Float[Array, ""]
    accuracy: Float[Array, " slots"]
    labels: Int[Array, ""]
    gradient_norm: Float[Array, ""]
    finite: Bool[Array, ""]


def train_step(
    target: Target,
    state: TrainState,
    batch: Batch,
    optimiser: optax.GradientTransformation,
    objective: Objective,
) -> tuple[TrainState, Metrics]:
    """Under `jit`, make `optimiser` and `objective` static, and donate `state`."""

    def weighted_sum(weights: Drafter, part: Batch) -> tuple[Array, tuple[Array, ...]]:
        drafter = state.replace(weights=weights).drafter
        scores = score_batch(target, drafter, part._replace(vocabulary=batch.vocabulary), objective)
        losses, slot_weights = objective.loss(scores)
        slot_weights = jnp.where(scores.valid, lax.stop_gradient(slot_weights), 0)
        counts = (slot_weights.sum(), scores.correct.sum((0, 1)), scores.valid.sum((0, 1)))
        return (
            jnp.where(scores.valid, losses + scores.selector_loss, 0) * slot_weights
        ).sum(), counts

    def one_part(part: Batch) -> Any:
        return jax.value_and_grad(weighted_sum, has_aux=True)(state.weights, part)

    # Sums are divided only at the end, so every label counts alike, whichever part it is in.
    rows = batch._replace(vocabulary=None)
    if objective.accumulate == 1:
        sums = one_part(rows)
    else:
        # Interleaved, so that each part has rows on every device.
        parts = jax.tree.map(
            lambda x: x.reshape(-1, objective.accumulate, *x.shape[1:]).swapaxes(0, 1), rows
        )
        shapes = jax.eval_shape(one_part, jax.tree.map(lambda x: x[0], parts))
        sums, _ = lax.scan(
            lambda sums, part: (jax.tree.map(jnp.add, sums, one_part(part)), None),
            jax.tree.map(jnp.zeros_like, shapes),
            parts,
        )
    (loss, (weight, correct, labels)), gradients = sums
    loss, gradients = jax.tree.map(
        lambda x: x / jnp.where(weight > 0, weight, 1), (loss, gradients)
    )

    norm = optax.tree.norm(gradients)
    finite = jnp.isfinite(loss) & jnp.isfinite(norm)
    updates, optimiser_state = optimiser.update(gradients, state.optimiser_state, state.weights)
    stepped = state.replace(
        weights=optax.apply_updates(state.weights, updates), optimiser_state=optimiser_state
    )
    state = jax.tree.map(lambda new, old: jnp.where(finite, new, old), stepped, state)
    return state, Metrics(loss, correct / jnp.maximum(labels, 1), labels.sum(), norm, finite)


def with_features(target: Target, drafter: Drafter, batch: Batch) -> Batch:
    if batch.features is not None:
        return batch
    layers = training_layers(drafter.config.feature_layers, target.config.depth)
    tokens, starts = jnp.asarray(batch.tokens), jnp.asarray(batch.starts)
    return batch._replace(features=compute_features(target, tokens, starts, layers))


def at_slots(values: Any, slots: Int[Array, "rows *shape"]) -> Array:
    """Each row's `values` at its own `slots`, which are clipped to the row."""
    return jax.vmap(lambda row, at: row.take(at, axis=0, mode="clip"))(values, slots)


def draft_blocks(
    target: Target, drafter: Drafter, batch: Batch, rematerialise: bool = False
) -> Float[Array, "rows blocks slots hidden"]:
    """The drafter's states at every anchor. A token's slot in the row is its position."""
    assert batch.features is not None
    features = jnp.asarray(batch.features[:, :, :-1], drafter.norm.weight.dtype)
    positions = jnp.broadcast_to(jnp.arange(features.shape[1]), features.shape[:2])
    anchors = jnp.maximum(batch.anchors, 0)
    roots, starts = at_slots(batch.tokens, anchors), at_slots(batch.starts, anchors)
    context = drafter.encode(features, positions)
    return drafter(target.replace(attention="xla"), context, roots, anchors, starts, rematerialise)


def label_slots(batch: Batch, count: int) -> tuple[Array, Bool[Array, "rows blocks slots"]]:
    """The `count` slots after each anchor, and which still belong to the anchor's answer."""
    anchors = jnp.asarray(batch.anchors)[..., None]
    slots = anchors + jnp.arange(1, count + 1)
    continues = (
        (anchors >= 0)
        & (slots < batch.tokens.shape[1])
        & at_slots(batch.is_answer, slots)
        & (at_slots(batch.starts, slots) <= anchors)
    )
    return slots, jnp.cumsum(~continues, axis=-1) == 0


def score_batch(target: Target, drafter: Drafter, batch: Batch, objective: Objective) -> Scores:
    drafter = drafter.astype(objective.dtype)
    batch = with_features(target, drafter, batch)
    assert batch.features is not None
    hidden = draft_blocks(target, drafter, batch, objective.rematerialise)
    slots, valid = label_slots(batch, hidden.shape[2])
    tokens, head = at_slots(batch.tokens, slots), target.output_head
    labels, own_head = tokens, drafter.head or head
    vocabulary, log_count = drafter.vocabulary, None
    if vocabulary is None and batch.vocabulary is not None:
        vocabulary, log_count = map(jnp.asarray, batch.vocabulary)
    if vocabulary is not None:
        labels = jnp.full(head.outputs, -1).at[vocabulary].set(jnp.arange(len(vocabulary)))[tokens]
        head = head.take(vocabulary)
        own_head = own_head.take(vocabulary) if drafter.vocabulary is None else own_head
        valid &= labels >= 0
    # The target predicts a token from its state at the token before.
    target_hidden = at_slots(batch.features[:, :, -1], slots - 1).astype(hidden.dtype)
    scores, logits, candidates = score_slots(
        Head(hidden, own_head, drafter.calibrate),
        Head(target_hidden, head, lambda logits: logits / objective.temperature),
        labels,
        valid,
        log_count,
        candidates=drafter.selector.top_k if drafter.selector else 1,
    )
    if drafter.selector is None:
        return scores
    candidates = candidates if vocabulary is None else vocabulary[candidates]
    before = at_slots(batch.tokens, slots - 1)[..., None]
    # The selector corrects the logits; it must not bend them, since they choose the candidates.
    selected = lax.stop_gradient(logits) + drafter.selector(hidden, before, candidates)[..., 0, :]
    found = jnp.where(candidates == tokens[..., None], jax.nn.log_softmax(selected), 0)
    return scores._replace(selector_loss=-found.sum(-1))
