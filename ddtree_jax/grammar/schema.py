"""JSON schemas: what llguidance would ignore or get wrong is refused here, by name and place."""

import functools
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from ddtree_jax.errors import InputError, did_you_mean
from ddtree_jax.grammar.refusals import complaint, json_text
from ddtree_jax.progress import log

Schema = dict[str, Any]

# As `json.dumps` writes it. Free whitespace would leave the grammar almost nothing to force.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPTIONS = {*_LAYOUT, "whitespace_pattern", "json_allowed_escapes"}

_NUMERIC = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_BY_TYPE = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": _NUMERIC,
    "integer": _NUMERIC,
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    "object": (
        *("properties", "patternProperties", "additionalProperties", "required"),
        *("minProperties", "maxProperties"),
    ),
}
_TYPED = {keyword for keywords in _BY_TYPE.values() for keyword in keywords}
ENFORCED = frozenset({"type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref", *_TYPED})
_ANNOTATIONS = {
    *("$schema", "$id", "id", "$anchor", "$defs", "definitions", "$comment", "title"),
    *("description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly"),
    *("contentMediaType", "contentEncoding", "discriminator"),
}
_UNSUPPORTED = {
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "nullable"),
    *("unevaluatedItems", "unevaluatedProperties", "contentSchema", "$dynamicRef"),
    *("$dynamicAnchor", "$recursiveRef", "$recursiveAnchor", "$vocabulary"),
}
_NAMED_PARTS = ("properties", "patternProperties", "$defs", "definitions")
_PARTS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("anyOf", "oneOf", "allOf"),
)
_EXACT_INTEGERS = 2**53


def json_rule(schema: Any, what: str = "the schema") -> str:
    """The Lark expression for a schema's instances."""
    return _json_rule(json_text({} if schema is True else schema, what), what)


@functools.lru_cache(maxsize=256)
def _json_rule(text: str, what: str) -> str:
    root = json.loads(text)
    if not isinstance(root, dict):
        raise InputError(f"{what} cannot be {text[:40]}; use an object of keywords")
    parts = list(_walk(root, "#"))
    for where, part in parts:
        if fault := _fault(part, where == "#"):
            raise InputError(f"{what}, at {where}: {fault}")
        for keyword in _idle_keywords(part):
            log.warning("%s, at %s: %r has no effect on this type", what, where, keyword)
    for _, part in parts:
        # Under an older draft llguidance would skip the newer keywords, such as `const`.
        part.pop("$schema", None)
        part.pop("discriminator", None)
        _untag(part, root)
    rule = _rule(root | {"x-guidance": _LAYOUT | root.get("x-guidance", {})})
    if cause := complaint(f"start: {rule}"):
        raise InputError(f"{what}{_locate(parts, cause)}; mend it")
    if loop := _endless_reference(root, parts):
        raise InputError(
            f"{what} is unsatisfiable: every value must hold another, through $ref {loop!r}; "
            "make that part optional"
        )
    return rule


def _rule(schema: Schema) -> str:
    return f"%json {json.dumps(schema)}"


def _walk(schema: Any, where: str) -> Iterator[tuple[str, Schema]]:
    """Every subschema with its JSON pointer, outer ones first."""
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from _walk(item, f"{where}/{index}")
    elif isinstance(schema, dict):
        yield where, schema
        for keyword, value in schema.items():
            if keyword in _PARTS:
                yield from _walk(value, f"{where}/{keyword}")
            elif keyword in _NAMED_PARTS and isinstance(value, dict):
                for name, item in value.items():
                    yield from _walk(item, f"{where}/{keyword}/{name}")


def _fault(schema: Schema, is_root: bool) -> str | None:
    for keyword, value in schema.items():
        if keyword in _UNSUPPORTED:
            return f"the keyword {keyword!r} is not supported; remove it"
        if keyword == "x-guidance":
            if not is_root or not isinstance(value, dict) or set(value) - _OPTIONS:
                return f"x-guidance belongs at the top, and takes {', '.join(sorted(_OPTIONS))}"
        elif keyword not in ENFORCED | _ANNOTATIONS and not keyword.startswith("x-"):
            return f"unknown keyword {keyword!r}; {did_you_mean(keyword, ENFORCED | _ANNOTATIONS)}"
        if keyword == "$ref" and not str(value).startswith("#"):
            return f"$ref {value!r} is never fetched; copy its schema into $defs"
        if keyword in ("const", "enum") and _has_inexact_integer(value):
            return f"{keyword} has an integer beyond 2**53, which would be rounded; use a string"
    least, required = schema.get("minProperties", 0), schema.get("required", [])
    if isinstance(least, int) and isinstance(required, list) and least > len(required) + 1:
        return "minProperties could be met by repeating a key; name the keys in required"
    return None


def _has_inexact_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_inexact_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT_INTEGERS


def types_of(schema: Schema) -> list[str]:
    """Empty if the schema names none."""
    declared = schema.get("type", [])
    return list(map(str, declared if isinstance(declared, list) else [declared]))


def _idle_keywords(schema: Schema) -> list[str]:
    types = types_of(schema)
    active = {keyword for name in types for keyword in _BY_TYPE.get(name, ())}
    return sorted(_TYPED.intersection(schema) - active) if types else []


def resolve(schema: Any, root: Schema) -> Any:
    """What the schema's `$ref` points to; the schema itself if it has none that is a pointer."""
    reference = schema.get("$ref") if isinstance(schema, dict) else None
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return schema
    found: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            found = found[int(name) if isinstance(found, list) else name]
    except (LookupError, TypeError, ValueError):
        return schema
    return found


def _untag(schema: Schema, root: Schema) -> None:
    """Turns a `oneOf` whose branches differ in a constant property into an `anyOf`.

    That is how Pydantic writes a discriminated union, and llguidance cannot see through its `$ref`s
    that at most one branch can match. The property becomes required.
    """
    branches = schema.get("oneOf")
    if not isinstance(branches, list) or not branches or "anyOf" in schema:
        return
    targets = [resolve(branch, root) for branch in branches]
    tags = list(map(_tags, targets))
    for name in tags[0]:
        if len({each[name] for each in tags if name in each}) == len(branches):
            schema["anyOf"] = schema.pop("oneOf")
            for target in targets:
                target["required"] = list(dict.fromkeys([*target.get("required", []), name]))
            return


def _tags(schema: Any) -> dict[str, str]:
    """An object's properties that are one constant string."""
    if not isinstance(schema, dict) or schema.get("type") != "object":
        return {}
    properties = schema.get("properties")
    if not isinstance(properties, dict) or not _is_names(schema.get("required", [])):
        return {}
    constants = {
        name: part.get("const") for name, part in properties.items() if isinstance(part, dict)
    }
    return {name: value for name, value in constants.items() if isinstance(value, str)}


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _locate(parts: list[tuple[str, Schema]], cause: str) -> str:
    """llguidance seldom says where. So find the innermost part that fails in the same way alone."""
    unsatisfiable = cause.startswith("Unsatisfiable")
    for where, part in reversed(parts):
        own = complaint(f"start: {_rule(part)}") if '"$ref"' not in json.dumps(part) else None
        if own and (own == cause or (unsatisfiable and own.startswith("Unsatisfiable"))):
            return f", at {where} ({', '.join(k for k in part if k in ENFORCED)}): {own}"
    return f": {cause}"


def _endless_reference(root: Schema, parts: list[tuple[str, Schema]]) -> str | None:
    """A `$ref` that keeps the schema from having any finite instance, if there is one."""
    targets = {part["$ref"]: resolve(part, root) for _, part in parts if "$ref" in part}
    # Those that are not pointers get the benefit of the doubt.
    ending = {ref for ref in targets if ref.split("/")[0] != "#"}

    def ends(schema: Any) -> bool:
        if not isinstance(schema, dict):
            return True
        return (
            ("$ref" not in schema or schema["$ref"] in ending)
            and all(map(ends, schema.get("allOf", [])))
            and all(any(map(ends, schema[k])) for k in ("anyOf", "oneOf") if k in schema)
            and all(map(ends, _needed_parts(schema)))
        )

    while found := {ref for ref in targets.keys() - ending if ends(targets[ref])}:
        ending |= found
    return None if ends(root) else min(targets.keys() - ending)


def _needed_parts(schema: Schema) -> list[Any]:
    """Subschemas that every instance has a value of."""
    if types_of(schema) == ["object"]:
        return [schema.get("properties", {}).get(name) for name in schema.get("required", [])]
    if types_of(schema) == ["array"]:
        return [*schema.get("prefixItems", []), schema.get("items")][
            : int(schema.get("minItems", 0))
        ]
    return []
