"""The calls and the reasoning of GLM, Kimi, DeepSeek, Granite, Mistral, Gemma 4 and gpt-oss.

The templates are stand-ins that hold each family's marks.
"""

# ruff: noqa: RUF001

import dataclasses
import random
import re

import jsonschema
import pytest

import ddtree_jax as dd
from ddtree_jax.engine.guided import steering_for
from ddtree_jax.engine.request import prepare
from ddtree_jax.grammar import Regex, Tools
from ddtree_jax.text.transcript import Transcript
from tests import cases, toys
from tests.grammar import kit
from tests.grammar.test_tools import ARGUMENTS, TOOLS, WEATHER

ARGUED = '{"city": "12", "days": ["c"]}'
EXPECTED = {"name": "sky", "arguments": {"city": "12", "days": ["c"]}}
LISTED = f'{{"name": "sky", "arguments": {ARGUED}'
FINAL, NEXT = "<|channel|>final<|message|>", "<|end|><|start|>assistant"
ANALYSIS = "<|channel|>analysis<|message|>"

# What lies before the calls, one call, what lies between two, and what follows them.
FAMILIES = {
    "glm-4.5": (
        "",
        "<tool_call>sky\n<arg_key>city</arg_key>\n<arg_value>12</arg_value>\n"
        '<arg_key>days</arg_key>\n<arg_value>["c"]</arg_value>\n</tool_call>',
        "\n",
        "",
    ),
    "glm-5": (
        "",
        "<tool_call>sky<arg_key>city</arg_key><arg_value>12</arg_value>"
        '<arg_key>days</arg_key><arg_value>["c"]</arg_value></tool_call>',
        "",
        "",
    ),
    "kimi": (
        "<|tool_calls_section_begin|>",
        f"<|tool_call_begin|>functions.sky:0<|tool_call_argument_begin|>{ARGUED}<|tool_call_end|>",
        "",
        "<|tool_calls_section_end|>",
    ),
    "deepseek-v3": (
        "<｜tool▁calls▁begin｜>",
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>sky\n```json\n{ARGUED}\n```<｜tool▁call▁end｜>",
        "\n",
        "<｜tool▁calls▁end｜>",
    ),
    "deepseek-v3.1": (
        "<｜tool▁calls▁begin｜>",
        f"<｜tool▁call▁begin｜>sky<｜tool▁sep｜>{ARGUED}<｜tool▁call▁end｜>",
        "",
        "<｜tool▁calls▁end｜>",
    ),
    "deepseek-v3.2": (
        "<｜DSML｜function_calls>\n",
        '<｜DSML｜invoke name="sky">\n'
        '<｜DSML｜parameter name="city" string="true">12</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">["c"]</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n",
        "",
        "</｜DSML｜function_calls>",
    ),
    "granite": ("<|tool_call|>[", LISTED + "}", ", ", "]"),
    "granite-3.1": ("<tool_call>[", LISTED + "}", ", ", "]"),
    "mistral-7b": ("[TOOL_CALLS] [", LISTED + ', "id": "a1b2c3d4e"}', ", ", "]"),
    "mistral-nemo": ("[TOOL_CALLS][", LISTED + "}", ", ", "]"),
    "mistral-3.2": ("", f"[TOOL_CALLS]sky[CALL_ID]a1b2c3d4e[ARGS]{ARGUED}", "", ""),
    "mistral": ("", f"[TOOL_CALLS]sky[ARGS]{ARGUED}", "", ""),
    "gemma": ("", '<|tool_call>call:sky{city:<|"|>12<|"|>,days:[<|"|>c<|"|>]}<tool_call|>', "", ""),
    "gpt-oss": (
        "",
        f"<|channel|>commentary to=functions.sky <|constrain|>json<|message|>{ARGUED}",
        "",
        "",
    ),
}
OTHER_MARKS = {"gemma": "<|channel><channel|><|tool_response>", "gpt-oss": f"{NEXT}<|call|>"}
OTHER_MARKS |= dict.fromkeys(["granite", "granite-3.1"], "<|tool_call|> and a JSON list")
TURNS = (
    "{% for m in messages %}{{ m.role }}{{ m.tool_call_id }}:{{ m.content }}"
    "{% for call in m.tool_calls %}[{{ call.id }}]{% endfor %};{% endfor %}"
)
BOTH = pytest.mark.parametrize("special", [True, False], ids=["special", "text"])


def template(family, invitation=""):
    marks = "".join(FAMILIES[family]) + OTHER_MARKS.get(family, "")
    return f"{{# tools {marks} #}}{TURNS}{invitation}"


def tokenizer(text, special=True):
    marks = re.findall(r"｜DSML｜|<(?!/?｜DSML)[^<>]+>|\[[A-Z_]+\]", text)
    return kit.tokenizer(text, tuple(sorted(set(marks))) * special)


def guide(family, tools, special=True):
    return kit.guide(tools, kit.vocabulary_of(tokenizer(template(family), special), 300))


def target_with(text):
    toy = toys.pair()[0]
    config = dataclasses.replace(toy.config, vocab_size=300, context_length=4096)
    return toy.replace(tokenizer=tokenizer(text), config=config, stop_ids=(kit.STOP,))


@BOTH
@pytest.mark.parametrize("family", FAMILIES)
def test_each_choice_allows_what_it_says(family, special):
    before, one, between, after = FAMILIES[family]
    call, two = before + one + after, before + one + between + one + after
    texts = {"text": "hi <b>", "call": call, "both": f"hi <{call}", "two": two}
    several = {"two"}
    if family == "gpt-oss":
        preamble = f"<|channel|>commentary<|message|>hi{NEXT}"
        texts, several = texts | {"text": f"{FINAL}hi <b>", "both": preamble + call}, set()
    texts["wrong"] = call.replace("sky", "sea")

    def allowed(*settings):
        guided = guide(family, Tools(TOOLS, *settings), special)
        encode = tokenizer(template(family), special).encode_framed
        paths = {name: tuple(encode(text)) for name, text in texts.items()}
        return {name for name, path in paths.items() if kit.STOP in kit.legal(guided.after(path))}

    both = set() if family in ("mistral-7b", "mistral-nemo") else {"both"}
    assert allowed() == {"text", "call"} | both | several
    assert allowed("none") == {"text"}
    assert allowed("required") == {"call"} | several
    assert allowed("sky") == {"call"}
    assert Tools(TOOLS).calls(texts["both"], template(family)) == [EXPECTED]
    assert not several or Tools(TOOLS).calls(two, template(family)) == [EXPECTED] * 2
    answer = texts["both"].removeprefix("<|channel|>commentary<|message|>")
    content = Tools(TOOLS).content(answer, template(family))
    assert content == ("hi" if family == "gpt-oss" else "hi <")
    for end in range(len(answer)):
        assert content.startswith(Tools(TOOLS).content(answer[:end], template(family), final=False))
    assert Tools(TOOLS).content(call, template(family)) == ""
    for end in range(len(call)):
        assert Tools(TOOLS).calls(call[:end], template(family)) in ([], [EXPECTED])


def rambled_calls(family, tools, special, count):
    rng, tools = random.Random(0), Tools(tools, "required", parallel=False)
    texts = (kit.ramble(guide(family, tools, special), rng) for _ in range(count))
    return [tools.calls(text, template(family)) for text in texts if text is not None]


@pytest.mark.parametrize("special", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_legal_call_parses_and_is_valid(family, special):
    seen = set()
    for [made] in rambled_calls(family, TOOLS, special, 30):
        jsonschema.validate(made["arguments"], WEATHER if made["name"] == "sky" else {"const": {}})
        seen |= {made["name"], *made["arguments"]}
    assert seen == {"sky", "now", *ARGUMENTS}


NESTED = {
    "properties": {
        "tree": {"$ref": "#/$defs/tree"},
        "Count": {"type": "integer", "minimum": 3, "maximum": 40},
        "ratio": {"type": ["number", "null"], "minimum": 0, "maximum": 1},
        "mode": {"enum": ["a b", 2, None, [True], {"k": "v"}]},
        "pair": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
        "table": {"type": "object", "additionalProperties": {"const": 1}},
        "anything": {},
    },
    "required": ["Count", "pair"],
    "$defs": {
        "tree": {
            "anyOf": [
                {"type": "string", "maxLength": 2},
                {"type": "object", "properties": {"next": {"$ref": "#/$defs/tree"}}},
            ]
        }
    },
}


def test_gemma_holds_nested_values_to_their_schemas():
    tools, seen = [{"name": "f", "parameters": NESTED}], set()
    for [made] in rambled_calls("gemma", tools, True, 60):
        jsonschema.validate(made["arguments"], NESTED)
        seen |= set(made["arguments"])
    assert seen == set(NESTED["properties"])

    text = (
        '<|tool_call>call:f{anything:[1.5,{a b:null}],Count:7,mode:{k:<|"|>v<|"|>},'
        'pair:[true,false],tree:{next:{next:<|"|>},<|"|>}}}<tool_call|>'
    )
    assert kit.accepts(guide("gemma", Tools(tools)), text)
    assert not kit.accepts(guide("gemma", Tools(tools)), text.replace(":7", ":2"))
    [call] = Tools(tools).calls(text, template("gemma"))
    assert call["arguments"] == {
        "anything": [1.5, {"a b": None}],
        "Count": 7,
        "mode": {"k": "v"},
        "pair": [True, False],
        "tree": {"next": {"next": "},"}},
    }


def test_what_gemma_cannot_write_is_refused():
    with pytest.raises(dd.InputError, match="cannot hold the key 'a:b'"):
        guide(
            "gemma",
            Tools([{"name": "f", "strict": True, "parameters": {"properties": {"a:b": {}}}}]),
        )


def prompt(text, messages, **settings):
    target = target_with(text)
    return target.tokenizer.decode(prepare(target, dd.Request(messages, **settings)).prompt_ids)


def test_a_template_may_call_the_switch_thinking():
    switch = "{{ '<think></think>' if thinking is false else '<think>' }}"
    assert prompt(template("kimi", switch), "q").endswith("</think>")
    assert prompt(template("kimi", switch), "q", thinking=True).endswith(";<think>")


def test_a_template_takes_options_but_not_its_own_arguments():
    render = tokenizer("{{ effort }}").render_chat
    assert render([{"role": "user", "content": "q"}], options={"effort": "low"}) == "low"
    for key in ("chat_template", "return_dict", "bos_token", "a b"):
        with pytest.raises(dd.InputError, match="cannot be an option"):
            render([{"role": "user", "content": "q"}], options={key: "x"})


HARMONY, GEMMA = template("gpt-oss", "<|start|>assistant"), template("gemma")
CALL = FAMILIES["gpt-oss"][1]


@pytest.mark.parametrize(
    ("text", "said", "reasoning", "answer"),
    [
        (HARMONY, f"{ANALYSIS}so{NEXT}{FINAL}yes", "so", "yes"),
        (HARMONY, f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{CALL}", "a\nb", CALL),
        (HARMONY, "<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        (HARMONY, f"{ANALYSIS}so", "so", ""),
        (GEMMA, "<|channel>thought\nso<channel|>yes", "so", "yes"),
        (GEMMA, "<b>yes", "", "<b>yes"),
    ],
)
def test_channels_part_reasoning_from_the_answer(text, said, reasoning, answer):
    target = target_with(text)
    job = prepare(target, dd.Request("q", thinking=text == GEMMA))
    transcript, given = Transcript(target.tokenizer, (), job.reasoning), ""
    for token in target.tokenizer.encode_framed(said):
        transcript.add(token)
        given += transcript.take(final=False)
        assert reasoning.startswith(job.reasoning.settled(transcript.text))
        # Nothing of the answer is given out before it is known to be that.
        assert transcript.parts()[1] or len(given) <= len(said) - len(answer)
    assert transcript.parts() == (reasoning, answer)
    assert given == said


@pytest.mark.parametrize(
    ("text", "settings", "said"),
    [
        (HARMONY, {"constraint": Regex("7")}, f"{ANALYSIS}aa{NEXT}{FINAL}7</s>"),
        (HARMONY, {"max_reasoning_tokens": 0}, f"{ANALYSIS}{NEXT}{FINAL}aa"),
        (HARMONY, {"constraint": Tools(TOOLS, "now")}, f"{ANALYSIS}aa{NEXT}<|channel|>comm"),
        (GEMMA, {"constraint": Regex("7"), "thinking": True}, "<|channel>thought\naa<channel|>7"),
    ],
)
def test_a_guide_writes_the_headers_of_channels(text, settings, said):
    """For a model that reasons in two letters, and otherwise takes the first legal token."""
    target = target_with(text)
    guided = steering_for(target, prepare(target, dd.Request("q", **settings))).guide
    end = "<|end|>" if text == HARMONY else "<channel|>"
    wishes, tokens = target.tokenizer.encode_framed(f"aa{end}"), []
    while len(target.tokenizer.decode(tokens)) < len(said):
        options = kit.legal(guided.after())
        tokens.append(wishes.pop(0) if wishes and len(options) > 200 else options[0])
        guided.commit(tokens[-1:])
    assert target.tokenizer.decode(tokens).startswith(said)


@pytest.mark.parametrize(("text", "stop"), [(HARMONY, "<|call|>"), (GEMMA, "<|tool_response>")])
def test_an_answer_stops_where_it_waits_for_a_tool(text, stop):
    target = target_with(text)
    stops = prepare(target, dd.Request("q", constraint=Tools(TOOLS))).stop_ids
    assert target.tokenizer.decode(stops) == f"</s>{stop}"


def test_the_end_of_a_message_ends_a_turn_only_where_there_are_no_channels():
    turns = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    assert len(tokenizer(turns).end_of_turn_ids) == 1
    assert tokenizer(turns + "{# <|channel|> #}").end_of_turn_ids == []


def test_a_prompt_is_framed_once_though_nothing_closes_its_turns():
    turns = "<go>{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    turns += "{{ '<assistant>' if add_generation_prompt }}"
    for given in ("q", "<go><user>q", "<go><user>q<assistant>"):
        assert prompt(turns, given) == "<go><user>q<assistant>"
    text = "<go><user>q<assistant>a<user>r<assistant>b"
    assert [text[slice(*span)] for span in tokenizer(turns).frame.answers(text)] == ["a<user>", "b"]


@pytest.mark.exhaustive
def test_trees_give_plain_decodings_call_through_the_channels():
    target, drafter = cases.pair("gpt-oss")
    marks = tuple(sorted(set(re.findall(r"<\|\w+\|>", HARMONY))))
    words = kit.tokenizer(HARMONY.replace(";", ","), marks, small=True)
    target = target.replace(tokenizer=words, stop_ids=(kit.STOP,))
    schema = {"properties": {"unit": {"enum": ["c", "f"]}}, "required": ["unit"]}
    tools = Tools([{"name": "sky", "parameters": schema}], "required")
    request = dd.Request("q", constraint=tools, max_reasoning_tokens=14, max_new_tokens=96)
    [plain] = dd.generate(target, None, [request])
    [reply] = dd.generate(target, drafter, [request], tree=dd.BestFirst(7))
    assert reply.token_ids == plain.token_ids
    assert max(reply.rounds) > drafter.config.block_size
    assert reply.text == f"{ANALYSIS}{reply.reasoning}{NEXT}{reply.answer}"
    [call] = reply.tool_calls
    jsonschema.validate(call["arguments"], schema)
