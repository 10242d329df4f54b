"""What a command keeps in order to start sooner changes none of its results."""

import json
import os
import subprocess
import sys

import pytest

import ddtree_jax as dd
from tests import cases, toys
from tests.pallas.conditions import needs_cpu_kernels

TEXTS = ["abc", " x</s>y ", "<s>", "Tom's 12 pens\n\n\u00e9 \U0001f600 ."]
CHAT = [{"role": role, "content": "x y"} for role in ("system", "user", "assistant", "user")]


def assert_as_transformers(tokenizer):
    assert tokenizer.shortcut
    slow = type(tokenizer)(tokenizer.load)
    for text in TEXTS:
        ids = slow.encode(text)
        assert (tokenizer.encode(text), tokenizer.decode(ids)) == (ids, slow.decode(ids))
    for chat in (CHAT, CHAT[1:2], CHAT[1:3]):
        for options in ({}, {"thinking": True}, {"answered": True}):
            assert tokenizer.render_chat(chat, **options) == slow.render_chat(chat, **options)


@pytest.mark.hub
def test_smollm2s_tokenizer_is_the_same_without_transformers():
    assert_as_transformers(dd.load_target().tokenizer)


@pytest.mark.parametrize(
    "template",
    [
        toys.TEMPLATE,
        "{% for m in messages %}\n  {% if m.role %}\n{{ m.content }}\n{% endif %}{% endfor %}",
        "{{ messages[0] | tojson }}",
        "{{ namespace(text=messages[0].content).text }}{{ dict(a=1) }}",
        "{% generation %}{{ messages[-1].content }}{% endgeneration %}",
    ],
)
def test_a_changed_template_is_noticed_and_rendered_as_transformers_does(template, tmp_path):
    folder = toys.write_target(tmp_path, toys.counting())
    dd.load_target(folder)
    (folder / "chat_template.jinja").write_text(template)
    tokenizer = dd.load_target(folder).tokenizer
    assert tokenizer.chat_template == template
    assert_as_transformers(tokenizer)


@pytest.mark.slow
@needs_cpu_kernels
def test_a_later_command_traces_nothing_and_survives_a_damaged_cache(tmp_path):
    case = cases.FIXTURES / "qwen2-sliding-target"
    command = [sys.executable, "-X", "importtime", "-m", "ddtree_jax", "generate", "--json"]
    command += ["--target", case / "target", "--drafter", case / "drafter", "--budget", "3"]
    command += ["--prompts", case / "prompts.jsonl", "--max-new-tokens", "9", "--weights", "int8"]
    environment = os.environ | {"DDTREE_CACHE": str(tmp_path), "JAX_LOG_COMPILES": "1"}

    def run(*flags):
        done = subprocess.run([*command, *flags], env=environment, capture_output=True, text=True)
        answers = [json.loads(line)["token_ids"] for line in done.stdout.splitlines()]
        return answers, "jit(interruptible_run)" in done.stderr, " transformers\n" in done.stderr

    target = dd.load_target(case / "target", weights="int8")
    plain = dd.generate(target, None, cases.prompts(case.name), max_new_tokens=9)
    wanted = [reply.token_ids for reply in plain]
    assert (run(), run()) == ((wanted, True, True), (wanted, False, False))
    assert run("--shape", "chain") == (wanted, True, False)
    for path in [*tmp_path.glob("programs/*"), *tmp_path.glob("configs/*")]:
        path.write_bytes(path.read_bytes()[1:])
    assert (run(), run()) == ((wanted, True, True), (wanted, False, False))
