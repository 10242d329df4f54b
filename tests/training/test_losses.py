import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from ddtree_jax.models.linear import Linear
from ddtree_jax.training import Decayed, DPace, Scores
from ddtree_jax.training.losses import Head, score_slots


def scores_of(probabilities, valid=None):
    log_probs = jnp.log(jnp.array([[probabilities]]))
    valid = jnp.array([[valid or [True] * len(probabilities)]])
    return Scores(log_probs, 7 + 0 * log_probs, valid, 0 * log_probs, valid)


@pytest.mark.parametrize(("block", "gamma"), [(8, 4), (10, 5), (16, 7)])
def test_the_decay_of_the_paper(block, gamma):
    losses, weights = Decayed()(scores_of([0.5] * (block - 1)))
    np.testing.assert_allclose(weights[0, 0], np.exp(-np.arange(block - 1) / gamma), rtol=1e-6)
    np.testing.assert_allclose(losses, np.log(2), rtol=1e-6)


def test_d_pace_weighs_a_slot_by_what_depends_on_it():
    losses, weights = DPace(distil=True)(scores_of([0.6, 0.2, 0.9], [True, True, False]))
    np.testing.assert_allclose(weights[0, 0], [0.8 + 0.8 * 0.6, 0.8 * 0.6, 0], rtol=1e-6)
    assert (losses == 7).all()


def test_vocabulary_blocks_equal_full_logits_in_value_and_gradient():
    random = np.random.default_rng(0)
    hidden, teacher = random.normal(size=(2, 2, 3, 4, 8)).astype("f")
    head, labels = (
        jnp.asarray(random.normal(size=(50, 8)), "f"),
        random.integers(50, size=(2, 3, 4)),
    )

    def blocked(hidden):
        heads = Head(hidden, Linear(head), jnp.tanh), Head(teacher, Linear(head), lambda x: 2 * x)
        scores, _, best = score_slots(*heads, labels, labels >= 0, candidates=3, block=16)
        return (scores.cross_entropy - 3 * scores.label_log_prob).sum(), (scores.correct, best)

    def whole(hidden):
        logits = jnp.tanh(hidden @ head.T)
        soft = optax.softmax_cross_entropy(logits, jax.nn.softmax(2 * teacher @ head.T))
        hard = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return (soft + 3 * hard).sum(), (logits.argmax(-1) == labels, jax.lax.top_k(logits, 3)[1])

    results = (jax.jit(jax.value_and_grad(f, has_aux=True))(hidden / 4) for f in (blocked, whole))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(1.0 * a, b, 1e-5, 1e-5), *results)


def test_a_sampled_token_stands_for_as_many_as_it_is_told():
    random = np.random.default_rng(0)
    hidden, teacher = random.normal(size=(2, 1, 2, 3, 8)).astype("f")
    rows, labels = jnp.asarray(random.normal(size=(3, 8)), "f"), np.zeros((1, 2, 3), int)

    @jax.jit
    def losses(rows, log_count):
        heads = (Head(states, Linear(rows), jnp.positive) for states in (hidden, teacher))
        return score_slots(*heads, labels, labels == 0, log_count)[0][:2]

    repeated = losses(rows[np.array([0, 1, 2, 2, 2])], None)
    np.testing.assert_allclose(losses(rows, np.log([1, 1, 3])), repeated, atol=1e-5)
