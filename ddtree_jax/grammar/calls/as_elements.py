"""Formats with an element for each argument: Qwen3.5's, GLM's and DeepSeek-V3.2's.

A string has no quotes. Any other value is JSON.
"""

# ruff: noqa: RUF001  (DeepSeek's marks have full-width bars)

import json
import re
from typing import Any

from ddtree_jax.errors import InputError
from ddtree_jax.grammar.calls.form import Call, Functions, Marked, expect, read_json
from ddtree_jax.grammar.calls.rules import Rules
from ddtree_jax.grammar.calls.text import listed_properties, text_schema, text_terminal
from ddtree_jax.grammar.keywords import Schema
from ddtree_jax.grammar.schema import json_rule


class _Elements(Marked):
    """`{}` stands for the name of the tool or of the argument."""

    head: str
    tail: str
    before_text: str
    before_json: str
    after_value: str

    def body(self, rules: Rules, name: str, schema: Schema) -> str:
        properties, required = listed_properties(schema, f"the tool {name}")
        elements = (
            f"({self._element(rules, name, schema, key)}){'?' * (key not in required)}"
            for key in properties
        )
        head, tail = map(rules.literal, (self.head.format(name), self.tail))
        return rules.rule(f"{head} {' '.join(elements)} {tail}")

    def _element(self, rules: Rules, name: str, schema: Schema, key: str) -> str:
        part, before_json = schema["properties"][key], rules.literal(self.before_json.format(key))
        if (text := text_schema(part, schema)) is None:
            own: Schema = {
                word: schema[word] for word in ("$defs", "definitions") if word in schema
            }
            own |= part if isinstance(part, dict) else {"allOf": [part]}
            if re.search(r'"\$ref": "#(?!/\$defs/|/definitions/)', json.dumps(own)):
                raise InputError(f"the tool {name} has a $ref outside $defs; move it there")
            return f"{before_json} {json_rule(own)} {rules.literal(self.after_value)}"
        what = f"the argument {key} of the tool {name}"
        value = rules.until(text_terminal(text, self.after_value.strip(), what), self.after_value)
        element = f"{rules.literal(self.before_text.format(key))} {value}"
        if "null" in text["type"]:
            return f"{element} | {before_json} {rules.until(json.dumps('null'), self.after_value)}"
        return element

    def read(self, answer: str, start: int, functions: Functions) -> tuple[Call, int]:
        head = expect(re.escape(self.head).replace(r"\{\}", r"([\w.-]+)"), answer, start)
        if head[1] not in functions:
            raise ValueError("cut off")
        schema, arguments, position = functions[head[1]], {}, head.end()
        for key, part in schema.get("properties", {}).items():
            if found := self._value(answer, position, key, text_schema(part, schema)):
                arguments[key], end = found
                position = expect(re.escape(self.after_value), answer, end).end()
        end = expect(re.escape(self.tail), answer, position).end()
        return Call(name=head[1], arguments=arguments), end

    def _value(
        self, answer: str, start: int, key: str, text: Schema | None
    ) -> tuple[Any, int] | None:
        """And where it ends; None if another element is next."""
        before_json, before_text = self.before_json.format(key), self.before_text.format(key)
        is_null = answer.startswith(f"{before_json}null{self.after_value}", start)
        if text is None or (is_null and "null" in text["type"]):
            is_next = answer.startswith(before_json, start)
            return read_json(answer, start + len(before_json)) if is_next else None
        if not answer.startswith(before_text, start):
            return None
        end = answer.index(self.after_value, start + len(before_text))
        return answer[start + len(before_text) : end], end


class QwenXml(_Elements):
    """Also Qwen3-Coder's."""

    marks, between = ("<tool_call>\n", "\n</tool_call>"), "\n"
    head, tail = "<function={}>\n", "</function>"
    before_text = before_json = "<parameter={}>\n"
    after_value = "\n</parameter>\n"


class Glm(_Elements):
    """`gap` follows every part: a newline up to GLM-4.6, and nothing since."""

    marks, tail = ("<tool_call>", ""), "</tool_call>"
    stop = "<|observation|>"

    def __init__(self, gap: str) -> None:
        self.gap = self.between = gap
        self.head, self.after_value = "{}" + gap, "</arg_value>" + gap
        self.before_text = self.before_json = f"<arg_key>{{}}</arg_key>{gap}<arg_value>"


class Dsml(_Elements):
    section, gap = ("<｜DSML｜function_calls>\n", "</｜DSML｜function_calls>"), "\n\n"
    marks = ('<｜DSML｜invoke name="', "")
    head, tail = '{}">\n', "</｜DSML｜invoke>\n"
    before_text = '<｜DSML｜parameter name="{}" string="true">'
    before_json = '<｜DSML｜parameter name="{}" string="false">'
    after_value = "</｜DSML｜parameter>\n"
