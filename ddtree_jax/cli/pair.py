"""The flags that name a target and its drafter."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tyro.conf import arg

from ddtree_jax.cli.console import Code, Count, Model, Text, parse_mesh
from ddtree_jax.progress import log

if TYPE_CHECKING:
    from ddtree_jax.drafters import Drafter
    from ddtree_jax.targets.target import Target


@dataclasses.dataclass(frozen=True)
class Pair:
    """The target and its drafter.

    Attributes:
        target: The model whose output you want. If left out, SmolLM2-135M-Instruct.
        target_kind: The function that declares a target whose family is not built in.
        drafter: A drafter trained for the target, a small language model, lookup or mtp. If left
            out, the bundled drafter for the default target, and lookup for any other.
        drafter_kind: The class of a custom drafter.
        block_size: Tokens in the drafter's block, counting the root. If left out, the drafter's
            own.
        dtype: The compute dtype. If left out, float32 on a CPU and bfloat16 elsewhere.
        weights: Quantise the target's weights while loading. By default they stay as in the
            checkpoint.
        mesh: The number of data-parallel devices, and of tensor-parallel devices.
    """

    target: Model = None
    target_kind: Code = None
    drafter: Model = None
    drafter_kind: Code = None
    block_size: Count = None
    dtype: Literal["float32", "bfloat16"] | None = None
    weights: Literal["int8"] | None = None
    mesh: Annotated[str, arg(metavar="DATA,MODEL")] = "1,1"

    @classmethod
    def named_by(cls, settings: Any) -> "Pair":
        """Copies these flags from an object that has attributes of the same names."""
        return cls(
            **{field.name: getattr(settings, field.name) for field in dataclasses.fields(cls)}
        )

    def load_target(self) -> "Target":
        from ddtree_jax.targets import loading

        name = self.target or loading.DEFAULT_TARGET
        log.debug("Loading %s", name)
        return loading.load_target(
            name,
            dtype=self.dtype,
            mesh=parse_mesh(self.mesh),
            weights=self.weights,
            kind=self.target_kind,
        )

    def load(self) -> tuple["Target", "Drafter"]:
        from ddtree_jax.drafters import loading
        from ddtree_jax.targets.loading import DEFAULT_TARGET

        name = loading.find_drafter(self.drafter, self.target or DEFAULT_TARGET)
        loading.check_drafter(name, self.drafter_kind)
        target = self.load_target()
        drafter = loading.load_drafter(self.drafter, target, kind=self.drafter_kind)
        shorter = self.block_size is not None
        return target, drafter.with_block_size(self.block_size or 0) if shorter else drafter

    def load_several(self, names: Sequence[str]) -> tuple["Target", dict[str, "Drafter"]]:
        """Loads the target and several drafters. `drafter_kind` applies only to custom ones."""
        from ddtree_jax.drafters import loading
        from ddtree_jax.targets.loading import DEFAULT_TARGET

        found = {name: loading.find_drafter(name, self.target or DEFAULT_TARGET) for name in names}
        kinds = {n: self.drafter_kind if loading.needs_a_kind(found[n]) else None for n in names}
        for name in names:
            loading.check_drafter(found[name], kinds[name])
        target = self.load_target()
        return target, {n: loading.load_drafter(found[n], target, kind=kinds[n]) for n in names}


@dataclasses.dataclass(frozen=True)
class Wording:
    """How prompts are formatted for the target.

    Attributes:
        system: A system message.
        thinking: Turn on the chat template's thinking mode.
        raw: Do not apply the chat template.
    """

    system: Text = None
    thinking: bool = False
    raw: bool = False
