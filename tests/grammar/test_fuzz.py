"""A seeded fuzzer: each constraint is refused in one line, or its random answers are valid.

FUZZ_SECONDS makes it run for that long, and FUZZ_SEED sets its first case. It runs in a process of
its own, which has a cap on its memory and on the time of each case.
"""

import collections
import faulthandler
import itertools
import json
import logging
import os
import random
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

import jsonschema
import pytest

from ddtree_jax.errors import InputError
from ddtree_jax.grammar import Choice, JsonSchema, Lark, Regex, Tools
from ddtree_jax.grammar.matcher import NO_TOKEN
from ddtree_jax.progress import log
from tests.grammar import formats, kit
from tests.grammar import random_grammars as make

pytestmark = pytest.mark.slow

QUICK_CASES = 80
MEMORY_BYTES = 3 * 2**30
SECONDS_FOR_A_CASE = 90


def answers(rng, constraint, words=None, is_lark=False):
    """Up to three random answers that came to their end."""
    for _ in range(3):
        guide, text = kit.guide(constraint, words), b""
        pieces = guide.vocabulary.pieces
        for _ in range(200):
            options = guide.after()
            # Rules of the client's own may do either, and the trial sees only a sample of answers.
            if is_lark and re.search(f"{NO_TOKEN}|%ignore", options.error or ""):
                break
            assert not options.error, f"after {text}: {options.error}"
            tokens = kit.legal(options)
            closing = [t for t in tokens if t == kit.STOP or pieces[t][:1] in b"\"'}],:\n<"]
            token = rng.choice(closing if closing and rng.random() < 0.5 else tokens)
            if token == kit.STOP:
                yield text.decode()
                break
            guide.commit([token])
            text += pieces[token]


def validate(value, schema, rigour):
    """`jsonschema` cannot judge a malformed schema, and takes for ever over an oversized one."""
    validator = jsonschema.Draft202012Validator
    if rigour == "oversized" or not validator(validator.META_SCHEMA).is_valid(schema):
        return 0
    # Python's floats round such numbers, and these keywords mean more to us than to `jsonschema`.
    if re.search(r'e[+-]\d|Infinity|\d{16}|"nullable": true|"\$?id"', json.dumps([value, schema])):
        return 0
    try:
        validator(schema).validate(value)
    except RecursionError:  # A reference that leads straight back to itself.
        return 0
    return 1


def random_schema(rng, rigour):
    makers = {
        "valid": make.valid_schema,
        "odd": make.odd_schema,
        "oversized": make.oversized_schema,
    }
    return makers[rigour](rng)


def fuzz_schema(rng, rigour, warnings):
    schema = random_schema(rng, rigour)
    return sum(validate(json.loads(x), schema, rigour) for x in answers(rng, JsonSchema(schema)))


def shuffled(rng, value):
    if isinstance(value, dict):
        return {key: shuffled(rng, value[key]) for key in rng.sample(list(value), len(value))}
    return [shuffled(rng, x) for x in value] if isinstance(value, list) else value


def fuzz_tool(rng, rigour, warnings):
    schema, is_strict = random_schema(rng, rigour), rng.random() < 0.5
    family, checked = rng.choice(list(formats.WRITERS)), 0
    words, write = formats.vocabulary(family, rng.random() < 0.5), formats.WRITERS[family]
    tools = Tools([{"name": "f", "parameters": schema, "strict": is_strict}], "f")
    try:
        texts = list(answers(rng, tools, words))
    except InputError as refusal:
        if is_strict or re.search(
            "does not describe an object|bytes; use at most|2,000", str(refusal)
        ):
            raise
        raise AssertionError("a tool that is not strict was refused") from refusal
    for text in texts:
        calls = tools.calls(text, formats.template(family))
        assert len(calls) == 1, text
        arguments = calls[0]["arguments"]
        if is_strict or not warnings:
            checked += validate(arguments, schema, rigour)
        if text == write("f", arguments) and rigour != "oversized":
            again = write("f", shuffled(rng, arguments))
            assert formats.accepts(kit.guide(tools, words), again), again
    return checked


def fuzz_regex(rng, rigour, warnings):
    pattern = make.oversized_regex(rng) if rigour == "oversized" else make.regex(rng)
    texts = list(answers(rng, Regex(make.garbled(rng, pattern) if rigour == "odd" else pattern)))
    assert rigour != "valid" or all(re.fullmatch(pattern, text, re.ASCII) for text in texts)
    return len(texts) * (rigour == "valid")


def fuzz_choice(rng, rigour, warnings):
    options = make.some(rng, make.TEXTS + make.JUNK * (rigour == "odd"), 5)
    if rigour == "oversized":
        options = [str(n) * rng.choice([1, make.size(rng)]) for n in range(make.size(rng))]
    texts = list(answers(rng, Choice(options)))
    assert set(texts) <= set(options)
    return len(texts)


def fuzz_lark(rng, rigour, warnings):
    grammar = make.oversized_lark(rng) if rigour == "oversized" else make.lark(rng)
    constraint = Lark(make.garbled(rng, grammar) if rigour == "odd" else grammar)
    if rng.random() < 0.3:
        constraint = Tools([{"name": "f"}], otherwise=constraint)
    list(answers(rng, constraint, is_lark=True))
    return 0


def run_case(seed, oversized_share):
    """The case's kind, whether it was refused, and how many of its answers were checked."""
    rng, warnings = random.Random(seed), []
    fuzz = rng.choice(
        [*[fuzz_schema] * 2, *[fuzz_tool] * 5, fuzz_regex, fuzz_lark, fuzz_lark, fuzz_choice]
    )
    roll = rng.random()
    rigour = "oversized" if roll < oversized_share else "odd" if roll < 0.4 else "valid"
    handler = logging.Handler()
    handler.emit = warnings.append
    log.handlers = [handler]
    try:
        return fuzz.__name__, "accepted", fuzz(rng, rigour, warnings)
    except InputError as refusal:
        if re.search("\n|panic", str(refusal)):
            raise
        return fuzz.__name__, "refused", 0


def main():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    seconds, first = float(os.environ.get("FUZZ_SECONDS", 0)), int(os.environ.get("FUZZ_SEED", 0))
    started, counts, slowest = time.monotonic(), collections.Counter(), 0
    for seed in itertools.count(first):
        if seed >= first + QUICK_CASES and time.monotonic() - started > seconds:
            break
        print(f"case {seed}", file=sys.stderr)
        faulthandler.dump_traceback_later(SECONDS_FOR_A_CASE, exit=True)
        begun = time.monotonic()
        kind, verdict, checked = run_case(seed, 0.1)
        counts.update({f"{kind} {verdict}": 1, "checked": checked})
        slowest = max(slowest, time.monotonic() - begun)
    print(json.dumps({**dict(sorted(counts.items())), "slowest": round(slowest, 1)}))


def test_no_constraint_crashes_stalls_or_allows_an_invalid_answer():
    command = [sys.executable, "-m", "tests.grammar.test_fuzz"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[result.stderr.rfind("\ncase ") :]
    print(result.stdout)
    counts = json.loads(result.stdout)
    assert counts["checked"] > QUICK_CASES / 2
    assert counts["fuzz_tool accepted"] > counts["fuzz_tool refused"] > 0


if __name__ == "__main__":
    main()
