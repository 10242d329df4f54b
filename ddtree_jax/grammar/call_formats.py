"""How each family of models writes a tool call: a grammar, and the parser that goes with it."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any, TypedDict

from ddtree_jax.errors import InputError
from ddtree_jax.files.conversation import Message
from ddtree_jax.grammar.constraints import regex_terminal
from ddtree_jax.grammar.keywords import ENFORCED, Schema, resolve, types_of
from ddtree_jax.grammar.schema import json_rule
from ddtree_jax.grammar.strings import patterns_of
from ddtree_jax.grammar.vocabulary import Vocabulary

Functions = Mapping[str, Schema]
"""The schema of each tool's arguments, by its name."""

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_END_OF_VALUE = "\n</parameter>\n"


class Call(TypedDict):
    name: str
    arguments: dict[str, Any]


class Tagged:
    """JSON between tags, as in Qwen2.5, Qwen3 and Hermes."""

    EXAMPLE = f'{_OPEN}\n{{"name": NAME, "arguments": {{...}}}}\n{_CLOSE}'

    def lark(
        self, functions: Functions, mode: str, parallel: bool, vocabulary: Vocabulary | None
    ) -> str:
        opening, closing = _tag(_OPEN, vocabulary), _tag(_CLOSE, vocabulary)
        calls = "rest" + f' ("\\n" {opening} rest)*' * parallel
        starts = {
            "auto": f"TEXT? | lead {calls}",
            "required": f"{opening} {calls}",
            "none": "TEXT?",
        }
        bodies = [
            self._body(f"call_{i}", *function) for i, function in enumerate(functions.items())
        ]
        choice = " | ".join(f"call_{i}" for i in range(len(bodies)))
        is_text = opening.startswith('"')
        return "\n".join(
            [
                f"start: {starts[mode]}",
                f"TEXT: /(?s:.+)/ & {_without(_OPEN)}",
                f"lead[lazy]: /(?s:.*)/ {opening}" if is_text else f"lead: TEXT? {opening}",
                f'rest: "\\n" ({choice}) "\\n" {closing}',
                *bodies,
            ]
        )

    def _body(self, rule: str, name: str, schema: Schema) -> str:
        return f"{rule}: {_json_call(name, 'arguments', schema)}"

    def parse(self, answer: str, functions: Functions) -> list[Call]:
        calls, position = [], 0
        # An answer that the limit cut off may end in a part of a call.
        with contextlib.suppress(ValueError):
            while (start := answer.find(_OPEN, position)) >= 0:
                call, position = self._read(answer, start + len(_OPEN) + 1, functions)
                calls.append(call)
        return calls

    def _read(self, answer: str, start: int, functions: Functions) -> tuple[Call, int]:
        call: tuple[Call, int] = json.JSONDecoder().raw_decode(answer, start)
        return call

    @staticmethod
    def spelled_out(message: Message) -> Message:
        """An earlier turn's calls as its text, for a template that would drop them."""
        if not message.get("tool_calls"):
            return message
        calls = (
            f"{_OPEN}\n{json.dumps(call['function'], ensure_ascii=False, default=str)}\n{_CLOSE}"
            for call in message["tool_calls"]
        )
        content = "\n".join([message["content"], *calls]).lstrip("\n")
        return {key: x for key, x in message.items() if key != "tool_calls"} | {"content": content}


class Xml(Tagged):
    """An element for each argument, as in Qwen3.5 and Qwen3-Coder. A string has no quotes."""

    def _body(self, rule: str, name: str, schema: Schema) -> str:
        listed = {"type", "properties", "required", "additionalProperties"}
        _refuse_all_but(listed, schema, f"the tool {name}")
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not set(required) <= set(properties):
            raise InputError(f"the tool {name} requires an argument that it does not list; add it")
        definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        elements, rules = [], []
        for index, (key, part) in enumerate(properties.items()):
            value, text = f"{rule}_{index}", _text_schema(part, schema)
            if text is None:
                own = definitions | (part if isinstance(part, dict) else {"allOf": [part]})
                if re.search(r'"\$ref": "#(?!/\$defs/|/definitions/)', json.dumps(own)):
                    raise InputError(f"the tool {name} has a $ref outside $defs; move it there")
                rules.append(f"{value}: {json_rule(own)} {json.dumps(_END_OF_VALUE)}")
            else:
                terminal = _text_terminal(text, f"the argument {key} of the tool {name}")
                rules.append(f"{value}[lazy]: ({terminal}) {json.dumps(_END_OF_VALUE)}")
            element = f"{json.dumps(f'<parameter={key}>{chr(10)}')} {value}"
            elements.append(element if key in required else f"({element})?")
        head = json.dumps(f"<function={name}>\n")
        return "\n".join([f'{rule}: {head} {" ".join(elements)} "</function>"', *rules])

    def _read(self, answer: str, start: int, functions: Functions) -> tuple[Call, int]:
        element = f"<parameter=(.*?)>\n(.*?){_END_OF_VALUE}"
        head = re.compile(r"<function=(.*)>\n").match(answer, start)
        if head is None:
            raise ValueError("cut off")
        schema, arguments, position = functions[head[1]], {}, head.end()
        while found := re.compile(element, re.DOTALL).match(answer, position):
            key, value, position = found[1], found[2], found.end()
            text = _text_schema(schema["properties"][key], schema)
            is_json = text is None or (value == "null" and "null" in text["type"])
            arguments[key] = json.loads(value) if is_json else value
        if not answer.startswith("</function>", position):
            raise ValueError("cut off")
        return Call(name=head[1], arguments=arguments), position


class Bare:
    """One call that is the whole answer, as in Llama 3."""

    def lark(
        self, functions: Functions, mode: str, parallel: bool, vocabulary: Vocabulary | None
    ) -> str:
        starts = {"auto": "TEXT? | call", "required": "call", "none": "TEXT?"}
        calls = " | ".join(_json_call(name, "parameters", each) for name, each in functions.items())
        # Llama may put this token before a call.
        tag = _tag("<|python_tag|>", vocabulary)
        lead = f"{tag}? " * (mode == "auto" and not tag.startswith('"'))
        return f"start: {starts[mode]}\nTEXT: /[^{{](?s:.*)/\ncall: {lead}({calls})"

    def parse(self, answer: str, functions: Functions) -> list[Call]:
        answer = answer.removeprefix("<|python_tag|>")
        with contextlib.suppress(ValueError):
            if answer.startswith("{"):
                call = json.loads(answer)
                return [Call(name=call["name"], arguments=call["parameters"])]
        return []


def takes_tools(template: str) -> bool:
    return bool(re.search(r"\btools\b", template))


def call_format(template: str) -> Tagged | Bare:
    if not takes_tools(template):
        return Tagged()
    if _OPEN in template and "<function=" in template:
        return Xml()
    if _OPEN in template and '"arguments"' in template.replace("\\", ""):
        return Tagged()
    if '"parameters": ' in template:
        return Bare()
    raise InputError(
        "the chat template writes tool calls in a format that is not known; describe the calls "
        "with a JSON schema or a Lark grammar"
    )


def _json_call(name: str, key: str, schema: Schema) -> str:
    head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": '
    return f'{json.dumps(head)} {json_rule(schema)} "}}"'


def _tag(text: str, vocabulary: Vocabulary | None) -> str:
    """In a grammar, text never matches a special token: that is named by its id."""
    tokens = vocabulary.spell(text.encode()) if vocabulary else []
    if vocabulary and len(tokens) == 1 and vocabulary.native.is_special_token(tokens[0]):
        return f"<[{tokens[0]}]>"
    return json.dumps(text)


def _without(tag: str) -> str:
    return f"~{regex_terminal(f'(?s:.*){tag}(?s:.*)')}"


def _text_schema(schema: Any, root: Schema) -> Schema | None:
    """If a schema is of a string, or of a string or null: the same, flat, with a list as `type`."""
    if not isinstance(schema, dict):
        return None
    flat = {key: value for key, value in schema.items() if key in ENFORCED}
    branches, null = flat.get("anyOf", []), {"type": "null"}
    nullable = list(flat) == ["anyOf"] and len(branches) == 2 and null in branches
    if nullable:
        flat = branches[branches[0] == null]
    if isinstance(flat, dict) and ENFORCED.intersection(flat) == {"$ref"}:
        flat = resolve(flat, root)
    if not isinstance(flat, dict):
        return None
    values = _listed_values(flat)
    types = set(types_of(flat) or ("string" if isinstance(v, str) else "other" for v in values))
    if types - {"null"} != {"string"}:
        return None
    nullable |= "null" in types and (not values or None in values)
    return flat | {"type": ["string", "null"] if nullable else ["string"]}


def _listed_values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", []))


def _text_terminal(schema: Schema, what: str) -> str:
    known = {"type", "enum", "const", "pattern", "format", "minLength", "maxLength"}
    _refuse_all_but(known, schema, what)
    most = int(schema["maxLength"]) if "maxLength" in schema else ""
    length = f"{int(schema.get('minLength', 0))},{most}"
    conditions = [f"/(?s:.{{{length}}})/", _without("</parameter>")]
    # Whole matches, which are stricter than the search that a schema's pattern asks for.
    conditions += map(regex_terminal, patterns_of(schema))
    if values := [value for value in _listed_values(schema) if isinstance(value, str)]:
        conditions.append(f"({' | '.join(map(json.dumps, values))})")
    return " & ".join(conditions) + ' | "null"' * ("null" in schema["type"])


def _refuse_all_but(keywords: set[str], schema: Schema, what: str) -> None:
    if others := sorted(ENFORCED.intersection(schema) - keywords):
        raise InputError(
            f"{what}: this model's call format cannot enforce {others[0]!r}; remove it"
        )
