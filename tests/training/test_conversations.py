"""From a file's row to the template and the labels."""

import dataclasses
import functools
import json
import random
import re

import pytest
import tokenizers

import ddtree_jax as dd
from ddtree_jax.engine.request import prepare
from ddtree_jax.targets.dated import as_it_began
from ddtree_jax.text.conversation import conversation_of
from ddtree_jax.text.prompt_files import Row, stream_prompts
from ddtree_jax.text.tokenizer import Tokenizer
from ddtree_jax.training import Document
from ddtree_jax.training.data.labels import of_completion
from ddtree_jax.training.data.sources import read_sources
from ddtree_jax.training.recipe import CorpusRecipe
from tests import toys
from tests.grammar import kit
from tests.text import templates

PLAIN = (
    "{% for m in messages %}<go>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<go>assistant\n{% endif %}"
)
# As Qwen3's, it skips unknown roles, and keeps reasoning only after the last question.
THINKER = """\
{%- set last = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}
{%- for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}
{{- '<go>' + m.role + '\n' }}
{%- set is_recent = m.role == 'assistant' and loop.index0 > last.question %}
{%- if is_recent and (loop.last or m.reasoning_content) %}
{{- '<think>' + (m.reasoning_content or '') + '</think>' }}
{%- endif %}
{{- m.content }}
{%- for call in m.tool_calls or [] %}({{ call.function.name }} {{ call.function.arguments.x }})
{%- endfor %}
{{- '</s>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<go>assistant\n<think>' + '</think>' * (not enable_thinking) }}
{%- endif %}"""
ASKED = "<go>user\nq</s>\n<go>assistant\n"


@functools.cache
def target(template):
    toy = toys.pair()[0]
    config = dataclasses.replace(toy.config, vocab_size=300)
    return toy.replace(tokenizer=kit.tokenizer(template, ("<go>",)), config=config, stop_ids=(0,))


def said(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.fixture
def learnt(tmp_path):
    """Each document's text with its labels in braces, or each question."""

    def read(template, *rows, **settings):
        (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
        recipe = CorpusRecipe(**{"keep_answers": True} | settings)
        return list(map(shown, read_sources(target(template), stream_prompts(path), recipe, 1024)))

    def shown(source):
        decode = target(PLAIN).tokenizer.decode
        if not isinstance(source, Document):
            return decode(source.prompt.tolist())
        pieces = (f"«{decode([t])}»" if a else decode([t]) for t, a in zip(*source, strict=True))
        return "".join(pieces).replace("»«", "")

    return read


def labels(documents):
    return re.findall("«(.*?)»", "".join(documents), re.DOTALL)


@pytest.mark.parametrize("template", [PLAIN, THINKER], ids=["plain", "thinker"])
@pytest.mark.parametrize("seed", range(12))
def test_a_conversation_survives_being_read_templated_and_labelled(template, seed, learnt):
    rng, thinking, messages, answers = random.Random(seed), seed % 2 == 0, [], []
    role, content = rng.choice([("role", "content"), ("from", "value")])

    def add(names, **more):
        text = "".join(rng.choices(["yes", "no", " assistant\n", "2"], k=rng.randint(1, 2)))
        messages.append({role: rng.choice(names), content: text, **more})
        return text

    for _ in range(rng.randint(1, 3)):
        add(["user", "human", "Human"])
        for calls in reversed(range(rng.randint(1, 3))):
            call = {"function": {"name": "f", "arguments": json.dumps({"x": len(messages)})}}
            more = {"tool_calls": [call]} if calls else {}
            thought = f"hm{len(messages)}" * (thinking and template == THINKER)
            more[rng.choice(["reasoning_content", "reasoning", "thinking"])] = thought
            answers.append((thought, add(["assistant", "gpt", "model"], **more), calls, call))
            if calls:
                add(["tool", "observation"])
    row = {"system": "Be brief.", rng.choice(["messages", "conversations"]): messages}
    documents = learnt(template, row, thinking=thinking)
    assert all(document.startswith("<go>system\nBe brief.</s>") for document in documents)
    assert len(documents) == 1 or (thinking and template == THINKER)
    for label, (thought, text, calls, call) in zip(labels(documents), answers, strict=True):
        x = json.loads(call["function"]["arguments"])["x"]
        written = f"(f {x})"
        if template == PLAIN:
            written = f'\n<tool_call>\n{{"name": "f", "arguments": {{"x": {x}}}}}\n</tool_call>'
        assert label == f"{thought}</think>" * bool(thought) + text + written * bool(calls) + "</s>"


def test_an_answer_with_no_weight_is_context(learnt):
    turns = [
        said("user", "q"),
        said("assistant", "bad"),
        said("user", "r"),
        said("assistant", "ok"),
    ]
    assert labels(learnt(PLAIN, {"messages": turns, "loss_mask": [0, 0, 0, 1]})) == ["ok</s>"]
    turns[3]["weight"] = 0
    assert labels(learnt(THINKER, {"messages": turns})) == ["bad</s>"]


@pytest.mark.parametrize("keep_answers", [False, True])
def test_a_loss_mask_is_obeyed(keep_answers, learnt):
    ids = target(PLAIN).tokenizer.encode_framed("qrstv")
    row = {"input_ids": ids, "loss_mask": [0, 1, 1, 0, 1]}
    assert learnt(PLAIN, row, keep_answers=keep_answers) == ["q«rs»t«v»"]


def test_templated_text_is_not_wrapped_again(learnt):
    answered = f"{ASKED}one</s>\n{ASKED}two</s>\n"
    assert learnt(PLAIN, {"text": answered}) == [f"{ASKED}«one</s>»\n{ASKED}«two</s>»\n"]
    assert learnt(PLAIN, {"text": answered}, keep_answers=False) == [f"{ASKED}one</s>\n{ASKED}"]
    for text in (ASKED, "<go>user\nq</s>", "q"):
        assert learnt(PLAIN, {"text": text}) == [ASKED]
    assert learnt(THINKER, {"text": f"{ASKED}<think>"}) == [f"{ASKED}<think>"]
    quoting = f"What is {ASKED}?"
    assert learnt(PLAIN, {"text": quoting}) == [ASKED.replace("q", quoting, 1)]


def test_templated_answers_end_with_other_tags_before_a_question_or_a_tools_result(learnt):
    """As in gpt-oss's template, where a call ends with a stop token."""
    template = (
        "{% for m in messages %}<go>{{ m.role }}:{{ m.content }}"
        "{{ '<return>' if loop.last and m.role == 'assistant' else '<end>' }}{% endfor %}"
        "{% if add_generation_prompt %}<go>assistant{% endif %}"
    )
    answers = [":a<end>", ":hm<end><go>assistant:call</s>", ":b<return>"]
    text = "<go>user:q<end>|<go>user:r<end>|<go>tool:7<end>|".replace("|", "<go>assistant{}")
    assert labels(learnt(template, {"text": text.format(*answers)})) == answers


def test_work_that_resumes_keeps_the_date_that_its_template_first_wrote(tmp_path):
    def asked(dated):
        return dated.tokenizer.decode(prepare(dated, dd.Request("q")).prompt_ids)

    clock = target("{{ strftime_now('%S.%f') }}" + PLAIN)
    assert asked(clock) != asked(clock)
    first = asked(as_it_began(clock, tmp_path))
    assert asked(as_it_began(clock, tmp_path)) == first != asked(as_it_began(clock, tmp_path / "b"))
    assert as_it_began(target(PLAIN), tmp_path / "c") is target(PLAIN)
    assert not (tmp_path / "c").exists()


def test_the_recipes_system_message_and_a_rows_tools_are_shown(learnt):
    row = {"messages": [said("user", "q"), said("assistant", "ok")], "tools": [{"name": "f"}]}
    assert learnt(THINKER, row, system="Hush.")[0].startswith("[f]<go>system\nHush.</s>")
    assert '{"name": "f"}' in learnt(PLAIN, row, keep_answers=False)[0]


def test_rows_that_cannot_be_used_are_counted(learnt, caplog):
    chats = [
        [],
        [said("gpt", "ok")],
        [said("system", "x")],
        [said("oracle", "x")],
        [{"role": "user"}],
    ]
    rows = [{"prompt": "q"}, {"id": 1}, *({"messages": chat} for chat in chats)]
    assert learnt(PLAIN, *rows, keep_answers=False) == [ASKED]
    assert sum(int(n) for n in re.findall(r"left out (\d) of 7 rows", caplog.text)) == 6
    assert "line 6: it has the role 'oracle'" in caplog.text


def test_python_reads_a_conversation_as_a_file_does():
    def text(template, *messages):
        job = prepare(target(template), dd.Request(list(messages)))
        return target(template).tokenizer.decode(job.prompt_ids)

    assert text(PLAIN, {"from": "human", "value": "q"}, said("assistant", "dropped")) == ASKED
    assert text(PLAIN, said("developer", "x"), said("user", "q")).startswith("<go>system\nx")
    assert text(PLAIN, said("oracle", "x"), said("user", "q")).startswith("<go>oracle\nx")
    with pytest.raises(dd.InputError, match="leaves out a message with the role 'oracle'"):
        text(THINKER, said("oracle", "x"), said("user", "q"))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "completion": "ok"},
        {"prompt": [said("user", "q")], "completion": [said("assistant", "ok")]},
        {"prompt": "q", "Completion": json.dumps([said("assistant", "ok")])},
        {"instruction": "q", "input": "", "output": "ok"},
        {"question": "q", "response": "ok"},
        {"problem": "q", "answer": 7, "solution": "ok"},
        {"prompt": "q", "chosen": [said("user", "q"), said("assistant", "ok")], "rejected": "no"},
        {"prompt": ASKED, "completion": "ok"},
        {"messages": [said("user", "q"), said("assistant", "ok")], "answer": "7"},
    ],
)
def test_an_answer_in_a_field_of_its_own_is_kept(row, learnt):
    assert [text.rstrip() for text in learnt(PLAIN, row)] == [f"{ASKED}«ok</s>»"]
    assert learnt(PLAIN, row, keep_answers=False) == [ASKED]


def test_a_raw_prompt_keeps_its_completion_and_rows_without_one_are_counted(learnt, caplog):
    rows = [{"prompt": "q", "completion": " ok"}, {"prompt": "r"}, {"prompt": "s", "output": {}}]
    assert learnt(PLAIN, *rows, raw=True) == ["q« ok</s>»", "r"]
    assert "1 of 3 rows bring no answer" in caplog.text
    assert "its output is neither a text nor messages" in caplog.text


def published_labels(name, messages, thinking):
    """The labelled text of a conversation under a published template."""
    loaded = templates.target(name)
    tags = ["<|call|>", "<|tool_response>", "<|observation|>"]
    waits = [ids[0] for ids in map(loaded.tokenizer.encode_framed, tags) if len(ids) == 1]
    loaded = loaded.replace(stop_ids=(*loaded.tokenizer.end_of_turn_ids, *waits))
    recipe = CorpusRecipe(keep_answers=True, thinking=thinking)
    documents = read_sources(loaded, [Row(conversation_of(messages), "")], recipe, 9000)
    return " ".join(loaded.tokenizer.decode(d.tokens[d.is_answer].tolist()) for d in documents)


@pytest.mark.parametrize("name", [*templates.FAMILIES, "mistral_7b_v0_3"])
def test_each_answer_and_call_is_labelled_once_and_nothing_else_is(name):
    rng = random.Random(name)
    for _ in range(4):
        thinking, words = rng.random() < 0.5, (f"Y{n}Y" for n in range(99))
        thought = {"reasoning_content": "hm" * thinking}
        messages = [said("system", "ZZ")]
        for _ in range(2):
            messages.append(said("user", "ZZ"))
            for _ in range(rng.randint(0, 2) * ("mistral" not in name)):
                text = next(words) if rng.random() < 0.5 else None
                call = templates.calling(("a", "f", {"x": next(words)}), content=text, **thought)
                messages += [call, said("tool", "ZZ", tool_call_id="a")]
            repeats = 1 if name in ("gemma3", "mistral_7b_v0_3") else rng.randint(1, 2)
            messages += [said("assistant", next(words), **thought) for _ in range(repeats)]
        found = re.findall(r"Y\d+Y|Z", published_labels(name, messages, thinking))
        assert sorted(found) == sorted(re.findall(r"Y\d+Y", json.dumps(messages)))


def test_reasoning_that_a_template_would_cut_from_an_answer_is_learnt():
    messages = [said("user", "q"), said("assistant", "<think>\nhm\n</think>\n\nyes")]
    assert published_labels("deepseek_r1_distill", messages, True).startswith("hm\n</think>\n\nyes")


GO, ONE, TWO = said("user", "go"), said("assistant", "one"), said("assistant", "two")


@pytest.mark.parametrize(
    ("row", "same"),
    [
        (
            {"prompt": "go", "response": '{"from": "Oslo"}'},
            [GO, said("assistant", '{"from": "Oslo"}')],
        ),
        ({"prompt": "go", "chosen": f"[{GO}\n {ONE}]"}, [GO, ONE]),
        ({"prompt": f"[{GO} {ONE}\n {GO}]", "chosen": [TWO]}, [GO, ONE, GO, TWO]),
        ({"prompt": "go", "chosen": [said("user", "go "), ONE]}, [GO, ONE]),
        (
            {"prompt": "go", "chosen": [said("system", "s"), GO, ONE]},
            [said("system", "s"), GO, ONE],
        ),
        ({"prompt": [GO, ONE, GO], "chosen": [GO, ONE, GO, TWO]}, [GO, ONE, GO, TWO]),
        ({"prompt": [GO, ONE, GO], "chosen": [GO, TWO]}, [GO, ONE, GO, TWO]),
        (
            {"prompt": [GO, said("assistant", "o")], "completion": [said("assistant", "ne")]},
            [GO, ONE],
        ),
        ({"prompt": "go", "completion": "one</s>\n"}, [GO, ONE]),
        ({"instruction": "go", "input": float("nan"), "output": "one"}, [GO, ONE]),
        (
            {"messages": [GO, ONE], "functions": [{"name": "f"}]},
            [GO | {"tools": [{"name": "f"}]}, ONE],
        ),
        ({"messages": [GO, ONE], "tools": {"name": "f"}}, [GO | {"tools": [{"name": "f"}]}, ONE]),
    ],
)
def test_columns_give_the_conversation_that_they_mean(row, same, learnt):
    assert learnt(THINKER, row) == learnt(THINKER, {"messages": same})


def test_messages_that_cannot_be_parsed_are_not_learnt_as_text(learnt):
    with pytest.raises(dd.InputError, match="its chosen cannot be read as a list of messages"):
        learnt(PLAIN, {"prompt": "go", "chosen": f"[{GO} ... {ONE}]"})


def test_a_completion_follows_the_prompts_own_tokens_and_has_one_stop():
    """As in Llama 2's first tokenizer, a space is put before each text that follows a BOS."""
    vocabulary = {"<s>": 0, "</s>": 1, "\u2581": 2, "a": 3, "b": 4, "\n": 5}
    native = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    native.add_special_tokens(["<s>", "</s>"])
    steps = [
        tokenizers.normalizers.Prepend("\u2581"),
        tokenizers.normalizers.Replace(" ", "\u2581"),
    ]
    native.normalizer = tokenizers.normalizers.Sequence(steps)
    native.decoder = tokenizers.decoders.Metaspace()
    loaded = target(PLAIN).replace(tokenizer=Tokenizer(native), stop_ids=(1,))
    for text in (" b", " b</s>\n"):
        document = of_completion(loaded, [0, 2, 3], [said("assistant", text)])
        assert (document.tokens.tolist(), document.is_answer.sum()) == ([0, 2, 3, 2, 4, 1], 3)
