"""What the package offers. `python -m tests.surface` records it, after a name has been added."""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

from ddtree_jax import cli
from ddtree_jax.cli.generate import JSON_KEYS
from ddtree_jax.training.recipe import Recipe, flatten

RECORD = Path(__file__).parent / "fixtures/surface.json"
PACKAGES = (
    "",
    ".tree",
    ".drafters",
    ".targets",
    ".layers",
    ".grammar",
    ".evaluation",
    ".plots",
    ".pallas",
    ".training",
)


def parameters(function):
    """In order; `*` marks one that is given by keyword, and `=` one that may be left out."""
    found = inspect.signature(function).parameters.values()
    return [
        "*" * (p.kind is p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty)
        for p in found
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def entries(name, value):
    if inspect.ismodule(value):
        for member, inner in vars(value).items():
            if getattr(inner, "__module__", None) == value.__name__ and member[0] != "_":
                yield from entries(f"{name}.{member}", inner)
    elif inspect.isclass(value):
        yield name, [] if issubclass(value, Exception) else parameters(value)
        for member, inner in vars(value).items():
            if member[0] != "_" and (inspect.isfunction(inner) or isinstance(inner, property)):
                yield from entries(f"{name}.{member}", inner)
    else:
        yield name, parameters(value) if inspect.isfunction(value) else []


def flags(command):
    for field in dataclasses.fields(command):
        if (
            field.default is dataclasses.MISSING
            and field.default_factory is not dataclasses.MISSING
        ):
            yield from flags(field.default_factory)
        else:
            yield f"*{field.name}{'=' * (field.default is not dataclasses.MISSING)}"


def surface():
    found = {}
    for package in PACKAGES:
        module = importlib.import_module(f"ddtree_jax{package}")
        for name in module.__all__:
            found |= entries(f"{module.__name__}.{name}", getattr(module, name))
    found |= {f"ddtree {name}": list(flags(command)) for name, command in cli.COMMANDS.items()}
    found["generate --json"] = [f"*{key}=" for key in JSON_KEYS]
    found["recipe"] = [f"*{key}=" for key in flatten(Recipe())]
    return found


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in sorted(surface().items())]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
