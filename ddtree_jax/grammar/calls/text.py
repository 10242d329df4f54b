"""Arguments that are strings, in formats that write them without quotes or escapes."""

import json
from typing import Any

from ddtree_jax.errors import InputError
from ddtree_jax.grammar.calls.rules import without
from ddtree_jax.grammar.constraints import regex_terminal
from ddtree_jax.grammar.keywords import ENFORCED, Schema, resolve, types_of
from ddtree_jax.grammar.strings import patterns_of


def text_schema(schema: Any, root: Schema) -> Schema | None:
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
    values = listed_values(flat)
    types = set(types_of(flat) or ("string" if isinstance(v, str) else "other" for v in values))
    if types - {"null"} != {"string"}:
        return None
    nullable |= "null" in types and (not values or None in values)
    return flat | {"type": ["string", "null"] if nullable else ["string"]}


def listed_values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", []))


def text_terminal(schema: Schema, ending: str, what: str) -> str:
    """The strings of a schema, but for those that hold their own `ending`."""
    known = {"type", "enum", "const", "pattern", "format", "minLength", "maxLength"}
    refuse_all_but(known, schema, what)
    most = int(schema["maxLength"]) if "maxLength" in schema else ""
    length = f"{int(schema.get('minLength', 0))},{most}"
    conditions = [f"/(?s:.{{{length}}})/", without(ending)]
    # Whole matches, which are stricter than the search that a schema's pattern asks for.
    conditions += map(regex_terminal, patterns_of(schema))
    if values := [value for value in listed_values(schema) if isinstance(value, str)]:
        conditions.append(f"({' | '.join(map(json.dumps, values))})")
    return " & ".join(conditions)


def refuse_all_but(keywords: set[str], schema: Schema, what: str) -> None:
    if others := sorted(ENFORCED.intersection(schema) - keywords):
        raise InputError(
            f"{what}: this model's call format cannot enforce {others[0]!r}; remove it"
        )


def listed_properties(schema: Schema, what: str) -> tuple[dict[str, Any], list[str]]:
    """An object's, and which of them it requires."""
    refuse_all_but({"type", "properties", "required", "additionalProperties"}, schema, what)
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not set(required) <= set(properties):
        raise InputError(f"{what} requires an argument that it does not list; add it")
    return properties, required
