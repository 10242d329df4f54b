"""What Pydantic and Zod write compiles, and every legal text is valid."""

import datetime
import decimal
import enum
import functools
import ipaddress
import json
import operator
import pathlib
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from ddtree_jax.grammar import Tools
from tests.grammar import kit
from tests.grammar.test_tools import XML


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


def model(**fields):
    return pydantic.create_model("_".join(fields), **{k: (v, ...) for k, v in fields.items()})


def tagged(name, *branches):
    return Annotated[functools.reduce(operator.or_, branches), pydantic.Field(discriminator=name)]


LETTER, PARCEL = model(kind=Literal["letter"], a=bool), model(kind=Literal["box", "bag"], b=bool)
CATS = tagged(
    "fur", *(model(kind=Literal["cat"], fur=Literal[n], **{"c" * n: bool}) for n in (1, 2))
)
STRINGS = [
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, uuid.UUID),
    *(pydantic.UUID4, pydantic.IPvAnyAddress, ipaddress.IPv6Address, ipaddress.IPv4Interface),
    pydantic.HttpUrl,
]
OTHERS = [
    *(pathlib.Path, pydantic.SecretStr, bytes),
    *(tagged("kind", LETTER, PARCEL), tagged("kind", LETTER, CATS), decimal.Decimal),
    *(dict[Size, bool], dict[Literal["a", "b"], bool], dict[uuid.UUID, bool]),
]
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
PATTERNS = [
    DECIMAL + r"\d*\.?\d*$",
    DECIMAL + r"\d*\.?\d{0,2}0*$",
    DECIMAL + r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
]


def texts(constraint, words=None, count=6):
    rng = random.Random(0)
    made = [kit.ramble(kit.guide(constraint, words), rng, 1000) for _ in range(count)]
    assert any(made)
    return filter(None, made)


@pytest.mark.parametrize("kind", [*STRINGS[4:-1], *OTHERS], ids=lambda kind: str(kind)[:40])
def test_pydantic_accepts_every_legal_text(kind):
    holder = model(x=kind)
    for text in texts(holder):
        jsonschema.validate(json.loads(text), holder.model_json_schema())
        if kind is not decimal.Decimal:  # Newer releases leave its strings free.
            holder.model_validate_json(text)


@pytest.mark.parametrize("kind", STRINGS, ids=str)
def test_a_format_holds_in_a_call_without_quotes(kind):
    tools = Tools([{"name": "f", "parameters": (holder := model(x=kind))}], "f")
    for text in texts(tools, kit.vocabulary(XML), 3):
        holder.model_validate(tools.calls(text, XML)[0]["arguments"])


def test_every_tag_of_a_union_is_legal():
    guide = kit.guide(model(x=tagged("kind", LETTER, PARCEL)))
    for kind, field, legal in (("box", "b", True), ("bag", "b", True), ("letter", "b", False)):
        assert kit.accepts(guide, json.dumps({"x": {"kind": kind, field: True}})) == legal


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_that_looks_ahead(pattern):
    schema = {"type": "string", "pattern": pattern}
    assert kit.accepts(
        kit.guide(schema), '"-12.50"' if pattern.startswith(DECIMAL) else '"a.b@c.de"'
    )
    assert not any(
        kit.accepts(kit.guide(schema), f'"{x}"') for x in ("", "-.", "a..b@c.de", ".a@c.de")
    )
    for text in texts(schema):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"propertyNames": {"type": "string"}, "additionalProperties": {"const": 1}},
            {"a": 1},
            {"a": 2},
        ),
        ({"propertyNames": {"pattern": "^a+$"}}, {"aa": 1}, {"b": 1}),
        ({"propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}),
        ({"type": "array", "uniqueItems": False, "maxContains": 1}, [1, 1], 1),
        ({"anyOf": [{"not": {}}, {"type": "integer"}]}, 1, "a"),
        ({"type": "integer", "nullable": True}, None, "a"),
        ({"type": "string", "format": "cuid", "pattern": "^c.$"}, "ca", "ac"),
    ],
)
def test_keywords_that_zod_and_openapi_write(schema, good, bad):
    assert [kit.accepts(kit.guide(schema), json.dumps(x)) for x in (good, bad)] == [True, False]


def test_an_unknown_format_is_named(caplog):
    assert kit.accepts(kit.guide({"type": "string", "format": "zip"}), '"a"')
    assert "'zip' is not enforced" in caplog.text
