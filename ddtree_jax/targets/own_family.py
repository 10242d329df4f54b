"""A family of targets that a user has declared, in a function of their own."""

import traceback
from collections.abc import Callable

import jax

from ddtree_jax.errors import InputError
from ddtree_jax.files.code import load_named
from ddtree_jax.files.fingerprint import fingerprint
from ddtree_jax.files.storage import digest
from ddtree_jax.layers.skeleton import Scope, Tensor
from ddtree_jax.targets.family import Raw
from ddtree_jax.targets.target import Target

TargetKind = str | Callable[[Raw, Scope], Target]
"""A function from a config.json and a scope to a skeleton, or its name as `FILE.py:NAME`."""


def declare_own(kind: TargetKind, raw: Raw, scope: Scope) -> Target:
    """Calls the function, and checks its skeleton. Its code is part of the target's identity."""
    declare = load_named(kind) if isinstance(kind, str) else kind
    name = getattr(declare, "__name__", str(kind))
    try:
        declared = declare(raw, scope)
    except InputError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames[1:] if frame.filename == frames[1].filename]
        where = "".join(f" at line {frame.lineno} of {frame.filename}" for frame in own[-1:])
        raise InputError(
            f"the family {name} failed{where} ({type(error).__name__}: {error}); mend it"
        ) from error
    if not isinstance(declared, Target):
        raise InputError(f"the family {name} gave no target; return what `assemble` returns")
    for path, leaf in jax.tree.leaves_with_path(declared):
        if not isinstance(leaf, Tensor):
            raise InputError(
                f"target{jax.tree_util.keystr(path)} of the family {name} is not a declared "
                "weight; declare it with scope.tensor, or make it static"
            )
    # Any key may matter to the user's code, except transformers' notes on how it saved the file.
    settings = {key: raw[key] for key in sorted(raw) if not key.startswith(("_", "transformers"))}
    code = digest([fingerprint(declare), settings])
    return declared.replace(kind=declare, config=declared.config.with_arithmetic(own_family=code))
