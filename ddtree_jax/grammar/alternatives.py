"""Expands a JSON schema's `$ref`, `allOf` and `anyOf` into a union of intersections."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from ddtree_jax.errors import InputError
from ddtree_jax.grammar.keywords import ENFORCED, Schema, anchors_of, resolve, types_of
from ddtree_jax.grammar.refusals import MAX_WIDTH

Parts = tuple[Schema, ...]
"""One alternative: schemas that a value must all meet.

Only their own keywords count, since their unions and `$ref`s are already expanded.
"""

KINDS = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_COMBINING = ("allOf", "anyOf", "oneOf")
_OWN = ENFORCED - {"$ref", *_COMBINING}


class Alternatives:
    """Expands the subschemas of one schema, which llguidance has already validated.

    That validation shows that the branches of each `oneOf` exclude each other, so it is treated as
    an `anyOf`.
    """

    def __init__(self, root: Schema, what: str) -> None:
        self._root, self._what = root, what
        self._anchors = anchors_of(root)
        self._known: dict[int, list[Parts]] = {}

    def __call__(self, schemas: Iterable[Any]) -> list[Parts]:
        """Lists the alternative ways in which a value can meet all of these schemas."""
        return self._product(map(self._expand, schemas))

    def _expand(self, schema: Any) -> list[Parts]:
        if not isinstance(schema, dict):
            return [()] if schema else []
        if id(schema) not in self._known:
            self._known[id(schema)] = []  # A branch that leads back here adds nothing.
            self._known[id(schema)] = self._product(self._factors(schema))
        return self._known[id(schema)]

    def _factors(self, schema: Schema) -> Iterator[list[Parts]]:
        if _OWN.intersection(schema):
            yield [(schema,)]
        if "$ref" in schema:
            target = self._anchors.get(schema["$ref"]) or resolve(schema, self._root)
            if target is schema and schema["$ref"] != "#":
                raise InputError(f"{self._what} has a $ref that leads nowhere; point it at $defs")
            yield self._expand(target)
        yield from map(self._expand, schema.get("allOf", []))
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                yield self._distinct(itertools.chain(*map(self._expand, schema[keyword])))

    def _product(self, factors: Iterable[list[Parts]]) -> list[Parts]:
        ways: list[Parts] = [()]
        for factor in factors:
            ways = self._distinct(left + right for left in ways for right in factor)
        return ways

    def _distinct(self, ways: Iterable[Parts]) -> list[Parts]:
        found: dict[frozenset[int], Parts] = {}
        for way in ways:
            parts = {id(part): part for part in way}
            found.setdefault(frozenset(parts), tuple(parts.values()))
            if len(found) > MAX_WIDTH:
                raise InputError(
                    f"{self._what} has a value with more than {MAX_WIDTH:,} alternatives; "
                    "simplify its unions"
                )
        return list(found.values())


def kind_of(value: Any) -> str:
    """The narrowest type of a JSON value."""
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def kinds_of(parts: Parts) -> frozenset[str]:
    """The JSON types that all the parts allow. Wherever `number` is allowed, so is `integer`."""
    return KINDS.intersection(*(_widened(types_of(part)) for part in parts if "type" in part))


def _widened(kinds: Iterable[str]) -> frozenset[str]:
    named = frozenset(kinds)
    return named | {"integer"} if "number" in named else named


def listed_values(parts: Parts) -> list[Any] | None:
    """The values common to every `enum` and `const` of the parts; None if they have neither."""
    lists = [[part["const"]] for part in parts if "const" in part]
    lists += [part["enum"] for part in parts if "enum" in part]
    if not lists:
        return None
    others = [{json.dumps(value, sort_keys=True) for value in each} for each in lists[1:]]
    return [x for x in lists[0] if all(json.dumps(x, sort_keys=True) in each for each in others)]


# The code below reads a schema as the client wrote it, so it must cope with a malformed one.


def combined(schemas: Iterable[Any], root: Schema) -> list[Schema]:
    """These schemas, and all that their references and unions lead to, each once."""
    found: dict[int, Schema] = {}
    waiting = list(schemas)
    for schema in waiting:
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            waiting.append(resolve(schema, root))
            for keyword in _COMBINING:
                waiting += schema[keyword] if isinstance(schema.get(keyword), list) else []
    return list(found.values())


def declared_kinds(schemas: Iterable[Any], root: Schema) -> frozenset[str]:
    """Every type that these schemas name or list a value of. If they name none, all types."""
    kinds: set[str] = set()
    for part in combined(schemas, root):
        listed = [part["const"]] if "const" in part else part.get("enum")
        named = KINDS.intersection(types_of(part))
        kinds |= named or set(map(kind_of, listed if isinstance(listed, list) else []))
        kinds |= {"null"} if named and part.get("nullable") is True else set()
    return _widened(kinds) or KINDS


class Signature:
    """The types that a tool's schema declares for its arguments.

    In a call format without quotes, the types decide whether `12` is a string or a number. The
    grammar and the parser both use this class, so they agree however much of the schema is
    enforced.
    """

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.listed: dict[str, list[Any]] = {}
        self._unlisted: list[Any] = []
        for part in combined([schema], schema):
            for key, value in _mapping(part.get("properties")).items():
                self.listed.setdefault(key, []).append(value)
            self._unlisted += _mapping(part.get("patternProperties")).values()
            self._unlisted.append(part.get("additionalProperties"))

    def kinds(self, key: str | None) -> frozenset[str]:
        """The JSON types of an argument. A `key` of None means any argument that is not listed."""
        schemas = self._unlisted if key is None else self.listed.get(key, self._unlisted)
        return declared_kinds(schemas, self.schema)


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
