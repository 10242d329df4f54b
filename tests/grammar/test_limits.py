"""No grammar crashes or stalls the process. It is refused before decoding, or it works."""

import functools
import itertools
import json
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ddtree_jax import InputError
from ddtree_jax.grammar import Choice, Constraint, Lark, Regex, Tools, compiling, isolation
from tests.grammar import formats, kit


def chain(length, link):
    """Definitions that each name the next."""
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": links | {f"d{length}": {}}}


def tool(schema, **more):
    return Tools([{"name": "f", "parameters": schema, **more}], "f")


def wide(count):
    return {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(count)}}


DEEP = chain(2000, lambda link: {"type": "object", "properties": {"next": link}})
SHARED = chain(36, lambda link: {"oneOf": [link, link]})
RULES = "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(5000)) + 'r5000: "b"'
TERMINALS = RULES.replace("\nr", "\nR").replace(" r", " R")
HIDDEN = {"properties": wide(200)["properties"] | {"z": {"pattern": "^ab(c{200}){200}$"}}}
REFUSED = {
    "references": (DEEP, "too long a chain"),
    "rules": (Lark(RULES), "too long a chain"),
    "terminals": (Lark(TERMINALS), "too long a chain"),
    "inline": (Lark(f"start: %json {json.dumps(DEEP)}"), "too long a chain"),
    "strict tool": (tool(DEEP, strict=True), "too long a chain"),
    "otherwise": (Tools([{"name": "f"}], otherwise=Lark(RULES)), "too long a chain"),
    "shared branches": (SHARED, "oneOf"),
    "width": (wide(2001), "at most 2,000"),
    "total width": ({"anyOf": [wide(1800)] * 3}, "at most 5,000"),
    "endless step": (
        Lark('start: "a" | "zq" x::0\nx::_: x::incr(_) "a" | "b"'),
        "line 2.*may change",
    ),
    "long constant": ({"properties": {"a": {"const": "a" * 20_000}}}, "16,384 bytes"),
    "long choice": (Choice(["a" * 20_000, "b" * 20_000]), "16,384 bytes"),
    "forced later": (Regex("[ab]c{20000}"), "16,384 bytes"),
    "regex in a corner": (HIDDEN, "16,384 bytes"),
    "dead end": (Lark('start: /[ab]/ dead\ndead: dead "d"'), "dead end"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_grammar_past_a_limit_is_refused_before_decoding(name):
    constraint, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        kit.guide(constraint)
    assert kit.accepts(kit.guide(Regex(f"a|{name}")), "a")


@pytest.mark.parametrize("schema", [DEEP, {"properties": {"a": {"enum": []}}, "required": ["a"]}])
def test_a_tool_that_is_not_strict_falls_back_on_its_types(schema, caplog):
    guide = kit.guide(tool(schema))
    calls = [formats.WRITERS["hermes"]("f", {key: {}}) for key in ("a", "b")]
    assert [formats.accepts(guide, call) for call in calls] == [True, False]
    assert "held only to" in caplog.text


def test_a_wide_schema_works_to_its_end():
    answer = json.dumps({f"p{n}": "a" for n in range(0, 1500, 250)})
    assert formats.accepts(kit.guide(wide(1500)), answer)


def test_a_long_answer_outlives_a_full_lexer():
    """With a bound on the length, each character adds states to a lexer that holds 50,000."""
    guide = kit.guide({"type": "string", "maxLength": 100_000})
    for text in (b'"', *[b"a" * 1000] * 60, b'"'):
        assert guide.after().error is None
        guide.commit(guide.vocabulary.spell(text))
    assert kit.legal(guide.after()) == [kit.STOP]


def test_answers_that_share_a_grammar_outlive_its_full_lexer():
    """Each random answer adds states to the one lexer."""
    rng, constraint = random.Random(0), Regex("[ab]*a[ab]{40}")
    for _ in range(60):
        guide = kit.guide(constraint)
        for _ in range(10):
            assert guide.after().error is None
            guide.commit(guide.vocabulary.spell(bytes(rng.choices(b"ab", k=100))))


def test_a_slow_mask_ends_its_answer(monkeypatch):
    guide = kit.guide(Regex("a+"))
    ticks = itertools.count(step=0.5)
    monkeypatch.setattr(time, "thread_time", lambda: next(ticks))
    errors = [guide.after(tuple(guide.vocabulary.spell(b"a" * n))).error for n in range(6)]
    assert errors == [None] * 5 + ["the constraint takes more than 50 ms for each token"]


def test_a_parameter_may_change_after_text():
    rules = 'start: p::0\np::_: "" %if is_ones([0:2])'
    rules += "".join(f' | "{x}" p::set_bit({n}) %if bit_clear({n})' for n, x in enumerate("ab"))
    guide = kit.guide(Lark(rules + " // p::incr(_)"))
    assert [kit.accepts(guide, text) for text in ("ab", "ba", "aa")] == [True, True, False]


def spin(_):
    signal.setitimer(signal.ITIMER_PROF, signal.getitimer(signal.ITIMER_PROF)[0] / 100)
    while True:
        pass


def grow(_):
    return len(bytearray(2 * isolation.MEMORY_BYTES))


def kill_the_helper(_):
    os.kill(os.getppid(), signal.SIGKILL)
    os._exit(0)


def test_a_job_is_stopped_at_its_limits():
    assert "seconds" in isolation.isolated(spin).overrun
    assert "MiB" in isolation.isolated(grow).overrun
    with pytest.raises(InputError, match="try again"):
        isolation.isolated(kill_the_helper)
    assert isolation.isolated(str, functools.partial(sum, [1, 2])).value == "3"


def test_a_class_of_the_users_stays_in_its_process():
    class Digits(Constraint):
        def lark(self, vocabulary=None):
            return "start: /[0-9]+/"

    assert kit.accepts(kit.guide(Digits()), "12")


def test_concurrent_compilations_leave_the_stack_size_of_new_threads_alone(monkeypatch):
    monkeypatch.setattr(compiling, "parser_for", lambda *_: None)
    usual = threading.stack_size(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: compiling._parser(None, "", 1), range(200)))
    assert threading.stack_size(usual) == 0
