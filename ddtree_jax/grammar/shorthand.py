"""The short ways to give a constraint, which prompt files use too."""

from collections.abc import Mapping
from typing import Any

from ddtree_jax.errors import InputError, did_you_mean
from ddtree_jax.grammar.constraints import Choice, Constraint, JsonSchema, Lark, Regex
from ddtree_jax.grammar.tools import Tools

# None of these is a keyword of JSON Schema.
_KINDS = {"json_schema": JsonSchema, "regex": Regex, "choice": Choice, "lark": Lark, "tools": Tools}


def as_constraint(given: Any) -> Constraint | None:
    """A dict such as `{"regex": "a+"}` names its kind. Any other, or a model class, is a schema."""
    if given is None or isinstance(given, Constraint):
        return given
    if isinstance(given, Mapping) and (kind := next((k for k in _KINDS if k in given), None)):
        known = [kind, *(("tool_choice", "parallel") if kind == "tools" else ())]
        options = {key: value for key, value in given.items() if key != kind}
        if unknown := [str(key) for key in options if key not in known]:
            cure = did_you_mean(unknown[0], known)
            raise InputError(f"a {kind} constraint cannot also have {unknown[0]!r}; {cure}")
        return _KINDS[kind](given[kind], **options)
    if isinstance(given, Mapping) or hasattr(given, "model_json_schema"):
        return JsonSchema(given)
    raise InputError(
        f"a constraint cannot be of type {type(given).__name__}; use JsonSchema, Regex, Choice, "
        "Lark or Tools from ddtree_jax.grammar"
    )
