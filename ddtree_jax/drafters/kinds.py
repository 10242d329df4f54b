"""Finds kinds of drafter by name, declares their skeletons, and reads and writes config.json."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from ddtree_jax.drafters.config import OUR_KEY, DrafterConfig, Metadata, Settings
from ddtree_jax.drafters.dflash.dflash2 import DFlash2
from ddtree_jax.drafters.dflash.domino import Domino
from ddtree_jax.drafters.dflash.dspark import DSpark
from ddtree_jax.drafters.dflash.formats import kind_in
from ddtree_jax.drafters.dflash.model import DFlash
from ddtree_jax.drafters.dflash.ubtree import UBTree
from ddtree_jax.drafters.protocol import Drafter
from ddtree_jax.drafters.stepwise.eagle3 import Eagle3
from ddtree_jax.drafters.stepwise.untrained import Untrained
from ddtree_jax.errors import InputError, did_you_mean
from ddtree_jax.files.code import load_named
from ddtree_jax.layers.config import reading
from ddtree_jax.layers.names import Names
from ddtree_jax.layers.skeleton import Scope, Tensor
from ddtree_jax.settings import from_table, is_integer

Kind = str | type
"""A built-in kind's name, `FILE.py:NAME`, or a subclass of `Drafter`."""

KINDS: dict[str, type[Drafter]] = {
    kind.kind: kind for kind in (DFlash, DFlash2, UBTree, DSpark, Domino, Eagle3)
}
FORMAT_VERSION = 1

_UNTRAINED = ("lookup", "mtp")


def kind_named(choice: Kind) -> type[Drafter]:
    kind: Any = choice
    if isinstance(choice, str):
        if choice in _UNTRAINED:
            raise InputError(
                f"{choice} is not trained, so it cannot be given as a kind; use --drafter {choice}"
            )
        if choice not in KINDS and ".py" not in choice:
            hint = did_you_mean(choice, [*KINDS, "FILE.py:NAME"])
            raise InputError(f"there is no kind of drafter {choice!r}; {hint}")
        kind = KINDS.get(choice) or load_named(choice)
    if not (isinstance(kind, type) and issubclass(kind, Drafter)):
        raise InputError(f"{choice} is no kind of drafter; subclass ddtree_jax.drafters.Drafter")
    if KINDS.get(kind.kind, kind) is not kind:
        raise InputError(f"{kind.kind} is the name of a built-in drafter; give yours another name")
    return kind


def built_in_base(kind: type[Drafter]) -> type[Drafter] | None:
    """The built-in kind that `kind` is, or is a variant of."""
    return next((base for base in kind.__mro__ if base in KINDS.values()), None)


def is_trainable(drafter: Drafter) -> bool:
    """Whether it has weights of its own, which can be trained and saved."""
    return not isinstance(drafter, Untrained) and bool(jax.tree.leaves(drafter))


def read_settings(table: Mapping[str, Any], where: str, more: Iterable[str] = ()) -> Settings:
    """The settings in a `[drafter]` section, whose `kind` decides which keys it may have."""
    kind = kind_named(table.get("kind", Settings.kind))
    return from_table(kind.Config.settings_type(), table, where, "drafter.", more)


def declare(
    kind: type[Drafter], config: DrafterConfig, metadata: Metadata, scope: Scope
) -> Drafter:
    skeleton = kind.declare(config, scope)
    for path, leaf in jax.tree.leaves_with_path(skeleton):
        if not isinstance(leaf, Tensor):
            where = kind.__name__ + jax.tree_util.keystr(path)
            raise InputError(
                f"{where} is not a declared weight; declare it with scope.tensor, or make it static"
            )
    names = Names.of(skeleton)
    stored = [tensor.name for tensor in names.declared]
    if twice := next((name for name in stored if stored.count(name) > 1), None):
        raise InputError(f"the drafter {kind.kind} declares {twice} twice; give each its own name")
    return skeleton.replace(config=config, metadata=metadata, names=names)


def parse_config(
    raw: Mapping[str, Any], given: Kind | None = None
) -> tuple[type[Drafter], DrafterConfig, Metadata]:
    """The kind, the config and the metadata that a drafter's config.json describes.

    A kind that is not built in must be `given`, because code that a file names is never imported.
    """
    kinds = [*KINDS.values()] if given is None else [kind_named(given)]
    with reading("the drafter's config.json"):
        ours = raw.get(OUR_KEY, {})
        if (version := ours.get("version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise InputError(f"the drafter has format {version}; upgrade ddtree-jax to read it")
        name = ours.get("kind")
        kind = next((k for k in kinds if (k.kind == name if name else k.recognises(raw))), None)
        if kind is None:
            raise InputError(_refusal(raw, name, kinds[0].kind if given else None))
        config = dataclasses.replace(kind.Config.from_json(raw), **ours.get("settings", {}))
        shortlist = tuple(map(int, ours.get("shortlist", ())))
        if not all(0 <= token < config.vocab_size for token in shortlist):
            raise ValueError("the shortlist has a token outside the vocabulary")
        if (window := ours.get("window")) is not None and not (is_integer(window) and window > 0):
            raise ValueError(f"a window cannot be {window!r}")
        return kind, config, Metadata(bool(ours.get("thinking")), shortlist, window=window)


def _refusal(raw: Mapping[str, Any], name: str | None, given: str | None) -> str:
    what = name or kind_in(raw)
    if given:
        return f"the drafter is of the kind {what}, not {given}; give its own kind"
    if name:
        return (
            f"the drafter is of the kind {name}, which is not built in; name its class with "
            "--drafter-kind FILE.py:NAME (drafter.kind in a recipe, kind= in Python)"
        )
    return (
        f"{what} is not supported as a drafter; use a language model, or one of {', '.join(KINDS)}"
    )


def config_json(drafter: Drafter) -> dict[str, Any]:
    metadata = drafter.metadata
    ours = {"version": FORMAT_VERSION, "kind": drafter.kind, "thinking": metadata.thinking}
    optional = {
        "settings": drafter.config.added_in(drafter.config),
        "window": metadata.window,
        "shortlist": list(metadata.shortlist),
    }
    return {**drafter.config.as_json(), OUR_KEY: ours | {k: v for k, v in optional.items() if v}}
