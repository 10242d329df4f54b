import random

import llguidance
import numpy as np
import pytest

from ddtree_jax import InputError
from ddtree_jax.grammar import Lark, Regex
from ddtree_jax.grammar.guide import Guide
from ddtree_jax.grammar.tools import as_constraint
from tests.grammar import kit
from tests.grammar.test_constraints import SCHEMAS


def spell(text):
    return tuple(kit.vocabulary().spell(text.encode()))


def letters(text):
    return tuple(spell(letter)[0] for letter in text)


def fresh_mask(constraint, tokens):
    """From a parser that has seen nothing else."""
    native = kit.vocabulary().native
    parser = llguidance.LLMatcher(native, as_constraint(constraint).lark(), log_level=0)
    assert all(map(parser.consume_token, tokens))
    allowed = np.flatnonzero(np.frombuffer(parser.compute_logit_bias(), np.uint8))
    return sorted(kit.STOP if token == native.eos_token else token for token in allowed.tolist())


@pytest.mark.parametrize(
    "constraint", [Regex("ab"), Regex("ab+"), Regex("(ab|a)*é"), *SCHEMAS[7:11]]
)
def test_drafts_leave_no_trace(constraint):
    """Every round tries legal tokens, illegal ones and stops, in any order."""
    rng, guide, committed = random.Random(0), kit.guide(constraint), []
    while len(committed) < 120:
        paths, good = [()], [()]
        for _ in range(12):
            path = rng.choice(paths[-3:] + good[:1])
            options = kit.legal(guide.after(path))
            assert options == (
                fresh_mask(constraint, committed + list(path)) if path in good else []
            )
            token = rng.choice([*rng.choices(options or [1], k=4), kit.STOP, rng.randrange(300)])
            paths.append((*path, token))
            good += paths[-1:] * (token in options and token != kit.STOP)
        if len(good) == 1:
            break
        committed += (accepted := rng.choice(good))
        guide.commit(accepted)
    assert committed


def test_a_draft_that_reaches_a_dead_end_spoils_nothing():
    guide = kit.guide(Lark('start: "x" ("a" dead | "b" "c")\ndead: dead "d"'))
    guide.commit(letters("x"))
    assert "no next token" in guide.after(letters("a")).error
    assert kit.accepts(guide, "bc")


def test_padding_rows_and_special_tokens_are_not_text():
    words = kit.vocabulary(kit.CHAT, ("<pad>",))
    assert max(kit.legal(kit.guide(Lark("start: <[*]>*"), words).after())) == len(words.pieces) - 1
    assert 1 not in kit.legal(kit.guide(Regex(".*"), words).after())


def test_a_stop_id_that_is_also_text_comes_only_at_the_end():
    [dot] = spell(".")
    guide = Guide(kit.vocabulary(), Regex(r"[.a]b"), [dot])
    assert dot not in kit.legal(guide.after())
    assert kit.legal(guide.after(letters("ab"))) == [dot]
    with pytest.raises(InputError, match="stop token"):
        Guide(kit.vocabulary(), Regex("a"), [])


@pytest.mark.parametrize(
    ("marker", "text", "ends"),
    [("xyz", "xyz", True), ("xyz", "xxyz", True), ("xyz", "xyv", False), ("xyz", "xyvz", False),
     ("xxy", "xxxy", True), ("xyxz", "xyxyxz", True)],
)  # fmt: skip
def test_the_constraint_starts_after_the_marker_however_rounds_split_it(marker, text, ends):
    tokens = letters(text)
    for split in range(len(tokens) + 1):
        guide = kit.guide(Regex("7"), reasoning_end=marker)
        guide.commit(tokens[:split])
        for end in range(split, len(tokens) + 1):
            is_constrained = kit.legal(guide.after(tokens[split:end])) == list(spell("7"))
            assert is_constrained == (ends and end == len(tokens))


def test_any_spelling_of_the_marker_counts_and_none_may_run_past_it():
    guide = kit.guide(Regex("7"), reasoning_end="ab>")
    assert spell("ab>") != letters("ab>")
    assert kit.legal(guide.after(spell("ab>"))) == kit.legal(guide.after(letters("ab>"))) != []
    [overrun] = spell(">{")
    assert overrun in kit.legal(guide.after(spell("a")))
    assert overrun not in kit.legal(guide.after(spell("ab")))


def test_reasoning_may_stop_only_if_no_answer_is_owed():
    settings = {"reasoning_end": "x", "max_reasoning_tokens": 5}
    assert kit.STOP not in kit.legal(kit.guide(Regex("7"), **settings).after())
    assert kit.STOP in kit.legal(kit.guide(None, **settings).after())


@pytest.mark.parametrize(("said", "forced"), [("", "xyz"), ("vv", "xyz"), ("vx", "yz")])
def test_the_limit_forces_the_rest_of_the_marker(said, forced):
    guide = kit.guide(Regex("7"), reasoning_end="xyz", max_reasoning_tokens=len(said))
    guide.commit(letters(said))
    for token in (*letters(forced + "7"), kit.STOP):
        assert kit.legal(guide.after()) == [token]
        guide.commit([token])
