"""Checks JSON schemas, and refuses any keyword that llguidance would ignore or get wrong."""

import json
from typing import Any

from ddtree_jax.errors import InputError, did_you_mean
from ddtree_jax.grammar import rewriting, strings
from ddtree_jax.grammar.keywords import (
    ANNOTATIONS,
    ENFORCED,
    UNSUPPORTED,
    Schema,
    idle_keywords,
    resolve,
    types_of,
    walk,
)
from ddtree_jax.grammar.refusals import (
    MAX_CHOICES,
    MAX_FORCED_BYTES,
    MAX_WIDTH,
    complaint,
    json_text,
)
from ddtree_jax.progress import log

# The spacing of `json.dumps`. With flexible white space the grammar could force almost no text.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPTIONS = {*_LAYOUT, "whitespace_pattern", "json_allowed_escapes"}

_EXACT_INTEGERS = 2**53


def json_rule(schema: Any, what: str = "the schema") -> str:
    """The Lark expression for a schema's instances, with their keys in the schema's order."""
    return json_expression(prepared(schema, what))


def json_expression(schema: Schema) -> str:
    """As `json_rule`, for a schema that needs no checks and no rewriting."""
    layout = _LAYOUT | schema.get("x-guidance", {})
    return f"%json {json.dumps(schema | {'x-guidance': layout})}"


def is_satisfiable(schema: Schema) -> bool:
    """Whether any value meets a schema, which must be a valid one of numbers or strings."""
    return _complaint(schema) is None


def _complaint(schema: Schema) -> str | None:
    return complaint(f"start: {json_expression(schema)}")


def prepared(schema: Any, what: str) -> Schema:
    """Checks a schema, and returns a copy that is rewritten for llguidance."""
    text = json_text({} if schema is True else schema, what)
    root = json.loads(text)
    if not isinstance(root, dict):
        raise InputError(f"{what} cannot be {text[:40]}; use an object of keywords")
    for _, part in walk(root, "#"):
        rewriting.simplify(part, root)
    parts = list(walk(root, "#"))
    for where, part in parts:
        for keyword in part:
            if fault := fault_of(keyword, part, where == "#"):
                raise InputError(f"{what}, at {where}: {fault}")
        if (width := _count_choices(part)) > MAX_WIDTH:
            raise InputError(
                f"{what}, at {where}: it has {width:,} optional properties and alternatives; use "
                f"at most {MAX_WIDTH:,}"
            )
        for keyword in (idle := idle_keywords(part)):
            log.warning("%s, at %s: %r has no effect on this type", what, where, keyword)
        if "format" not in idle and not strings.is_enforced(part):
            log.warning("%s, at %s: the format %r is not enforced", what, where, part["format"])
    if (choices := sum(_count_choices(part) for _, part in parts)) > MAX_CHOICES:
        raise InputError(
            f"{what} has {choices:,} optional properties and alternatives; use at most "
            f"{MAX_CHOICES:,}"
        )
    _rewrite(root, parts)
    if cause := _complaint(root):
        raise InputError(f"{what}{_locate(parts, cause)}; mend it")
    if loop := _endless_reference(root, parts):
        raise InputError(
            f"{what} is unsatisfiable: every value must hold another, through $ref {loop!r}; "
            "make that part optional"
        )
    return root


def _count_choices(schema: Schema) -> int:
    """A subschema's optional properties and alternatives, which widen the parser's state.

    Strings and numbers in an `enum` do not count, since the lexer handles them.
    """
    properties = schema.get("properties")
    optional = set(properties) if isinstance(properties, dict) else set()
    optional -= set(map(str, _listed(schema, "required")))
    branches = (x for keyword in ("anyOf", "oneOf", "enum") for x in _listed(schema, keyword))
    return len(optional) + sum(isinstance(x, dict | list) for x in branches)


def schema_complaint(schema: Schema) -> str | None:
    """llguidance's error about a schema, if any, once its strings and unions are rewritten."""
    root = json.loads(json.dumps(schema))
    _rewrite(root, list(walk(root, "#")))
    return _complaint(root)


def _rewrite(root: Schema, parts: list[tuple[str, Schema]]) -> None:
    for _, part in parts:
        # Under an older version of JSON Schema, llguidance would skip newer keywords such as
        # `const`.
        part.pop("$schema", None)
        part.pop("discriminator", None)
        rewriting.untag(part, root)
        rewriting.spell_out_string(part)


def fault_of(keyword: str, schema: Schema, is_root: bool) -> str | None:
    """Why one of a schema's keywords cannot be enforced, if llguidance would not say so."""
    value = schema[keyword]
    if keyword in UNSUPPORTED:
        return f"the keyword {keyword!r} is not supported; remove it"
    if keyword == "x-guidance":
        if not is_root or not isinstance(value, dict) or set(value) - _OPTIONS:
            return f"x-guidance belongs at the top, and takes {', '.join(sorted(_OPTIONS))}"
    elif keyword not in ENFORCED | ANNOTATIONS and not keyword.startswith("x-"):
        return f"unknown keyword {keyword!r}; {did_you_mean(keyword, ENFORCED | ANNOTATIONS)}"
    if keyword == "$ref" and not str(value).startswith("#"):
        return f"$ref {value!r} is never fetched; copy its schema into $defs"
    if keyword in ("const", "enum") and _has_inexact_integer(value):
        return f"{keyword} has an integer beyond 2**53, which would be rounded; use a string"
    if keyword in ("const", "enum", "properties", "required") and _is_too_long(keyword, value):
        return f"{keyword} forces more than {MAX_FORCED_BYTES:,} bytes of text at once; shorten it"
    required = schema.get("required", [])
    is_count = keyword == "minProperties" and isinstance(value, int)
    if is_count and isinstance(required, list) and value > len(required) + 1:
        return "minProperties could be met by repeating a key; name the keys in required"
    return None


def _is_too_long(keyword: str, value: Any) -> bool:
    """Whether a constant or a key, which the grammar would force whole, is past the limit."""
    texts = value if keyword != "const" and isinstance(value, dict | list) else [value]
    return any(len(json.dumps(x, ensure_ascii=False).encode()) > MAX_FORCED_BYTES for x in texts)


def _has_inexact_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_inexact_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT_INTEGERS


def _locate(parts: list[tuple[str, Schema]], cause: str) -> str:
    """Adds a location to llguidance's error: the innermost subschema that gives it on its own."""
    unsatisfiable = cause.startswith("Unsatisfiable")
    for where, part in reversed(parts):
        own = _complaint(part) if '"$ref"' not in json.dumps(part) else None
        if own and (own == cause or (unsatisfiable and own.startswith("Unsatisfiable"))):
            return f", at {where} ({', '.join(k for k in part if k in ENFORCED)}): {own}"
    return f": {cause}"


def _endless_reference(root: Schema, parts: list[tuple[str, Schema]]) -> str | None:
    """A `$ref` that keeps the schema from having any finite instance, if there is one."""
    targets = {str(part["$ref"]): resolve(part, root) for _, part in parts if "$ref" in part}
    # References that are not JSON pointers are assumed to end.
    ending = {ref for ref in targets if ref.split("/")[0] != "#"}

    def ends(schema: Any) -> bool:
        if not isinstance(schema, dict):
            return True
        unions = filter(None, (_listed(schema, keyword) for keyword in ("anyOf", "oneOf")))
        return (
            (str(schema.get("$ref")) not in targets or str(schema["$ref"]) in ending)
            and all(map(ends, _listed(schema, "allOf")))
            and all(any(map(ends, branches)) for branches in unions)
            and all(map(ends, _needed_parts(schema)))
        )

    while found := {ref for ref in targets.keys() - ending if ends(targets[ref])}:
        ending |= found
    return None if ends(root) else min(targets.keys() - ending)


def _needed_parts(schema: Schema) -> list[Any]:
    """The subschemas of the properties and items that every instance must have."""
    properties, least = schema.get("properties"), schema.get("minItems")
    if types_of(schema) == ["object"] and isinstance(properties, dict):
        return [properties.get(str(name)) for name in _listed(schema, "required")]
    if types_of(schema) == ["array"] and isinstance(least, int):
        return [*_listed(schema, "prefixItems"), schema.get("items")][:least]
    return []


def _listed(schema: Schema, keyword: str) -> list[Any]:
    """A keyword's value if it is a list, or else []. llguidance skips unused definitions."""
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
