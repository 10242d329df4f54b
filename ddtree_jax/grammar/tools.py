"""The `Tools` constraint: tools in OpenAI's format, called in the model's own format."""

import collections
import dataclasses
import json
import re
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

from ddtree_jax.errors import InputError, did_you_mean
from ddtree_jax.grammar.alternatives import KINDS, Signature
from ddtree_jax.grammar.call_formats import call_format
from ddtree_jax.grammar.calls.as_json import Hermes
from ddtree_jax.grammar.calls.form import Call, CallFormat, Openings
from ddtree_jax.grammar.calls.rules import Rules, preceded
from ddtree_jax.grammar.constraints import Constraint, check_keys, constraint_of, schema_of
from ddtree_jax.grammar.keywords import Schema, types_of
from ddtree_jax.grammar.refusals import MAX_TOOLS, json_text
from ddtree_jax.grammar.relaxing import relaxed, types_only
from ddtree_jax.grammar.schema import prepared
from ddtree_jax.grammar.vocabulary import Vocabulary
from ddtree_jax.progress import log
from ddtree_jax.text.conversation import function_of

_MODES = ("auto", "required", "none")
_ADDING_ARGUMENTS = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependencies", "dependentSchemas"}


@dataclasses.dataclass(frozen=True)
class Tools(Constraint):
    """Shows the model some tools, and constrains its calls to their parameter schemas.

    Attributes:
        tools: Each is `{"type": "function", "function": {"name", "description", "parameters"}}`, or
            just the inner dict. The parameters are a JSON schema or a Pydantic model. Unless a tool
            has `"strict": true`, a keyword that cannot be enforced gets a warning, not an error.
        tool_choice: `auto` allows text, calls or both; `required` only calls; `none` only text.
            A tool's name, bare or in OpenAI's dict, asks for one call of that tool.
        parallel: Whether an answer may make several calls.
        otherwise: A constraint on an answer that makes no call, such as a schema or a Pydantic
            model. With one, no text comes before the calls.
    """

    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel: bool = True
    otherwise: Constraint | Mapping[str, Any] | type | None = None

    def lark(self, vocabulary: Vocabulary | None = None) -> str:
        """The answer's grammar. If it may be calls or `otherwise`, this covers only the calls."""
        mode, parallel = self._mode(), self.parallel and self.tool_choice in _MODES
        form = call_format(vocabulary.template) if vocabulary else Hermes()
        rules = Rules(vocabulary)
        if (other := self._otherwise()) and mode == "none":
            return preceded(rules.literal(form.openings(()).header), other.lark(vocabulary))
        mode = "required" if other else mode
        tools = {each["name"]: _arguments(form, rules, each) for each in self._callable()}
        return rules.lark(form.start(rules, tools, mode, parallel))

    def calls(self, answer: str, template: str) -> list[Call]:
        """The complete calls in an answer."""
        if self._otherwise():
            answer = answer if self._opens_a_call(answer, template) else ""
        functions = {each["name"]: Signature(_parameters(each)) for each in self._callable()}
        return call_format(template).parse(answer, functions) if functions else []

    def content(self, answer: str, template: str, final: bool = True) -> str:
        """The text before the calls. Unless `final`, text that may begin a call is held back."""
        if not self._otherwise():
            return call_format(template).content(answer, final)
        begun = answer.lstrip(string.whitespace)
        may_open = not final and any(x.startswith(begun) for x in self._openings(template).texts)
        return "" if may_open or self._opens_a_call(answer, template) else answer

    def described(self) -> list[dict[str, Any]]:
        """Each tool's name, description and parameters, as plain JSON values."""
        if not isinstance(self.tools, list | tuple) or not self.tools:
            raise InputError("tools must be a list; give at least one tool")
        if len(self.tools) > MAX_TOOLS:
            raise InputError(f"there are {len(self.tools):,} tools; give at most {MAX_TOOLS:,}")
        functions = [_function(tool, number) for number, tool in enumerate(self.tools, 1)]
        [(name, count)] = collections.Counter(each["name"] for each in functions).most_common(1)
        if count > 1:
            raise InputError(f"two tools are named {name}; rename one")
        json_text(functions, "the list of tools")
        return functions

    def _mode(self) -> str:
        return str(self.tool_choice) if self.tool_choice in _MODES else "required"

    def _callable(self) -> list[dict[str, Any]]:
        """The tools that `tool_choice` lets the model call."""
        functions, choice = self.described(), self.tool_choice
        if choice in _MODES:
            return [] if choice == "none" else functions
        name = function_of(choice).get("name") if isinstance(choice, Mapping) else choice
        if chosen := [each for each in functions if each["name"] == name]:
            return chosen
        cure = did_you_mean(str(name)[:64], [*_MODES, *(each["name"] for each in functions)])
        raise InputError(f"tool_choice cannot be {name!r}; {cure}")

    def _otherwise(self) -> Constraint | None:
        """The constraint on an answer without calls, if `tool_choice` allows such an answer."""
        other = constraint_of(self.otherwise)
        if isinstance(other, Tools):
            raise InputError("otherwise cannot be more tools; give them all in one list")
        return None if self._mode() == "required" else other

    def _openings(self, template: str) -> Openings:
        if self.tool_choice == "none":
            return Openings(())
        # This runs for each streamed token, so it avoids `described`, which processes the schemas.
        return call_format(template).openings([function_of(tool)["name"] for tool in self.tools])

    def _opens_a_call(self, answer: str, template: str) -> bool:
        return answer.lstrip(string.whitespace).startswith(self._openings(template).texts)


def alternative(constraint: Constraint, template: str) -> tuple[Tools, Openings] | None:
    """The `otherwise` branch of `Tools`, and the openings that tell tool calls apart from it.

    It is None unless the answer may be either calls or `otherwise`.
    """
    if not isinstance(constraint, Tools) or constraint._mode() != "auto":
        return None
    if constraint._otherwise() is None:
        return None
    return dataclasses.replace(constraint, tool_choice="none"), constraint._openings(template)


def plain_tools(tools: Tools, plain: Callable[[Constraint], Constraint]) -> Tools:
    """The same tools as plain JSON values. `plain` converts `otherwise` in the same way."""
    chosen, other = tools._callable(), tools._otherwise()
    choice = tools.tool_choice if tools.tool_choice in _MODES else {"name": chosen[0]["name"]}
    functions = json.loads(json.dumps(tools.described()))
    return Tools(functions, choice, bool(tools.parallel), other and plain(other))


def has_lax_tools(constraint: Constraint) -> TypeGuard[Tools]:
    """Whether the answer may call a tool that is not strict."""
    return isinstance(constraint, Tools) and not all(
        x.get("strict") for x in constraint._callable()
    )


def loosened(tools: Tools) -> Tools:
    """The same tools, with each non-strict tool's schema reduced to its arguments' types."""
    functions = [
        each
        if each.get("strict")
        else {"name": each["name"], "parameters": types_only(_parameters(each)), "strict": True}
        for each in tools._callable()
    ]
    return dataclasses.replace(tools, tools=functions)


def _function(tool: Any, number: int) -> dict[str, Any]:
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        raise InputError(f'tool {number} is not a function; give {{"type": "function", ...}}')
    function = dict(function_of(tool))
    name = function.get("name")
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise InputError(f"tool {number} is named {name!r}; use letters, digits, _ . and -")
    if "parameters" in function:
        function["parameters"] = schema_of(function["parameters"], _schema_name(name))
        return function
    # Unknown keys are allowed, since clients add their own, but not a misnamed `parameters`.
    for key, value in function.items():
        if isinstance(value, Mapping) and re.match(
            "param|arg|input_?schema|schema", str(key), re.I
        ):
            raise InputError(
                f"the tool {name} has the unknown key {key!r}; did you mean 'parameters'?"
            )
    return function


def _parameters(function: Mapping[str, Any]) -> Schema:
    schema = function.get("parameters") or {"properties": {}}
    # Some clients name the type in their own way, such as `dict`.
    kinds = KINDS.intersection(types_of(schema)) if isinstance(schema, dict) else {"other"}
    if kinds and "object" not in kinds:
        what = _schema_name(function["name"])
        raise InputError(f"{what} does not describe an object; give it properties")
    # A function takes no arguments but those that it lists, unless another keyword may add some.
    listed, required = schema.get("properties"), schema.get("required")
    is_whole = isinstance(listed, dict) and not schema.keys() & _ADDING_ARGUMENTS
    if isinstance(listed, dict) and isinstance(required, list):
        is_whole &= all(str(key) in listed for key in required)
    return ({"additionalProperties": False} if is_whole else {}) | schema | {"type": "object"}


def _arguments(form: CallFormat, rules: Rules, function: Mapping[str, Any]) -> str:
    """The expression for a tool's arguments."""
    given, what = _parameters(function), _schema_name(function["name"])
    signature = Signature(given)
    if "x-guidance" in given:
        log.warning("%s: 'x-guidance' has no effect, since the call's format is fixed", what)
    if function.get("strict"):
        return form.arguments(rules, prepared(given, what), signature, what)
    try:
        return form.arguments(rules, prepared(relaxed(given, what), what), signature, what)
    except InputError as refusal:
        cause = str(refusal).rpartition(";")[0]
        log.warning("%s; so %s is held only to its arguments' types", cause, function["name"])
        return form.arguments(rules, types_only(given), signature, what)


def _schema_name(tool: str) -> str:
    return f"the schema of the tool {tool}"


def as_constraint(given: Any) -> Constraint | None:
    """Like `constraint_of`, but a dict with the key `tools` holds the arguments of `Tools`."""
    if isinstance(given, Mapping) and "tools" in given:
        check_keys(given, ["tools", "tool_choice", "parallel", "otherwise"])
        return Tools(**given)
    return constraint_of(given)
