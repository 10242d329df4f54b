"""Runs a checkpoint's chat template, which is untrusted Jinja code, in a sandbox.

The environment is the one that transformers documents for templates. It is set up here because
importing transformers would add a third to the time of a short command.
"""

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import jinja2.utils

from ddtree_jax.errors import InputError


def render(source: str, variables: Mapping[str, Any], now: datetime.datetime | None = None) -> str:
    """Renders a template. `now` is the time that it sees, by default the current time."""

    def strftime_now(format: str) -> str:
        return (now or datetime.datetime.now()).strftime(format)

    try:
        return _compiled(source).render({**_as_json_data(variables), "strftime_now": strftime_now})
    except Exception as error:  # A template can fail in any way that Python can.
        cause = " ".join(str(error).split())
        raise InputError(f"the chat template refused the messages: {cause}") from error


def _as_json_data(value: Any) -> Any:
    """Copies a value as plain JSON data, since a template could call other objects' methods."""
    text = json.dumps(value, default=lambda x: dict(x) if isinstance(x, Mapping) else str(x))
    return json.loads(text)


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise, "dict": _Dict(), "namespace": _Namespace}
    return environment.from_string(source)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks an answer for trainers, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Dict:
    """Stands for the type `dict`, whose unbound methods would get around the sandbox's checks."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **named: Any) -> dict[Any, Any]:
        return dict(*pairs, **named)


class _Namespace(jinja2.utils.Namespace):
    """A namespace on which a template cannot define hooks, such as `__html__`, that get called."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") and name != "_Namespace__attrs":
            return object.__getattribute__(self, name)
        return super().__getattribute__(name)
