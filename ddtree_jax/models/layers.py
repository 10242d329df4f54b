"""The layers that targets and drafters share.

Activations are `[rows, blocks, nodes, hidden]`; `pallas.mask` defines those axes. A pass only
reads the caches. It returns what each node would add to them, and `commit` adds a path's.
"""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ddtree_jax.models.config import StackConfig
from ddtree_jax.models.linear import Linear
from ddtree_jax.models.mesh import DATA, MODEL, constrain
from ddtree_jax.models.rope import Rotation
from ddtree_jax.models.weights import Scope, select
from ddtree_jax.pallas import KeyValues, TreeMask, tree_attention

Hidden = Float[Array, "rows blocks nodes hidden"]


def static(**details: Any) -> Any:
    """A field that is part of a record's type, not one of its arrays."""
    return struct.field(pytree_node=False, **details)


class Block(struct.PyTreeNode):
    """What every layer of one pass is told about the nodes."""

    mask: TreeMask
    rotation: Rotation
    attention: str = static()


class Path(struct.PyTreeNode):
    """For each row, the first `count` of `nodes` become its tokens from position `start` on."""

    nodes: Int[Array, "rows path"]
    count: Int[Array, " rows"]
    start: Int[Array, " rows"]

    def gather(self, x: Array, axis: int = 1) -> Array:
        """Takes each row's path from the `axis` of `x` that holds nodes."""
        return jax.vmap(lambda row, nodes: row.take(nodes, axis - 1, mode="clip"))(x, self.nodes)

    def write(self, buffer: Array, values: Array, axis: int = 1) -> Array:
        """Writes `values` along the `axis` of `buffer` that holds positions, up to `count`."""
        steps = jnp.arange(self.nodes.shape[1])
        past_the_end = buffer.shape[axis]
        slots = jnp.where(steps < self.count[:, None], self.start[:, None] + steps, past_the_end)

        def write(buffer: Array, slots: Array, values: Array) -> Array:
            return buffer.at[slots].set(values, mode="drop")

        # Mapped over leading axes in their order, the scatter needs no transposed copy.
        for _ in range(axis - 1):
            write = jax.vmap(write, (0, None, 0))
        return jax.vmap(write)(buffer, slots, values.astype(buffer.dtype))


class Mixer(Protocol):
    """The sublayer through which a node sees earlier tokens."""

    def empty_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> Any: ...

    def __call__(self, x: Hidden, cache: Any, block: Block) -> tuple[Hidden, Any]: ...

    def commit(self, cache: Any, pending: Any, path: Path) -> Any: ...


class FeedForward(Protocol):
    def __call__(self, x: Hidden) -> Hidden: ...


class Wrapper(Protocol):
    """Changes a sublayer's input, and returns it with a change for the sublayer's output."""

    def __call__(self, x: Hidden) -> tuple[Hidden, Callable[[Hidden], Hidden]]: ...


def _wrap(wrapper: Wrapper | None, x: Hidden) -> tuple[Hidden, Callable[[Hidden], Hidden]]:
    return (x, lambda output: output) if wrapper is None else wrapper(x)


class RmsNorm(struct.PyTreeNode):
    """Scales by `offset + weight`."""

    weight: Float[Array, " channels"]
    epsilon: float = static()
    offset: float = static(default=0.0)

    @classmethod
    def declare(cls, scope: Scope, channels: int, epsilon: float, offset: float = 0.0) -> "RmsNorm":
        return cls(scope.tensor("weight", channels, fill=1 - offset), epsilon, offset)

    def __call__(self, x: Float[Array, "*tokens channels"]) -> Float[Array, "*tokens channels"]:
        wide = x.astype(jnp.float32)
        unit = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        return (unit * (self.offset + self.weight.astype(jnp.float32))).astype(x.dtype)


class Mlp(struct.PyTreeNode):
    """SwiGLU."""

    gate: Linear
    up: Linear
    down: Linear

    @classmethod
    def declare(cls, scope: Scope, hidden: int, size: int, bias: bool = False) -> "Mlp":
        return cls(
            gate=Linear.declare(scope / "gate_proj", size, hidden, split=0, bias=bias),
            up=Linear.declare(scope / "up_proj", size, hidden, split=0, bias=bias),
            down=Linear.declare(scope / "down_proj", hidden, size, split=1, bias=bias),
        )

    def __call__(self, x: Hidden) -> Hidden:
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


def repeated_heads(mesh: Mesh, heads: int, size: int) -> np.ndarray:
    """The channels of `heads`, each head repeated if there are too few for one on every device."""
    copies = max(1, mesh.shape[MODEL] // heads)
    return np.arange(heads * size).reshape(heads, size).repeat(copies, axis=0).ravel()


class Attention(struct.PyTreeNode):
    """Grouped-query attention with RoPE. Its cache holds keys and values by position.

    Attributes:
        query: May give each head a second half, which gates the head's output.
    """

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    query_norm: RmsNorm | None
    key_norm: RmsNorm | None
    heads: int = static()
    kv_heads: int = static()
    head_size: int = static()
    window: int | None = static()
    mesh: Mesh = static()

    @classmethod
    def declare(
        cls,
        scope: Scope,
        config: StackConfig,
        layer: int,
        *,
        head_norms: bool,
        input_bias: bool,
        output_bias: bool,
        gated: bool = False,
        norm_offset: float = 0.0,
    ) -> "Attention":
        hidden, size = config.hidden_size, config.head_size
        channels = repeated_heads(scope.mesh, config.kv_heads, size)

        def project(name: str, heads: int) -> Linear:
            return Linear.declare(scope / name, heads * size, hidden, split=0, bias=input_bias)

        def project_kv(name: str) -> Linear:
            return jax.tree.map(lambda t: select(t, channels), project(name, config.kv_heads))

        def norm(name: str) -> RmsNorm | None:
            return (
                RmsNorm.declare(scope / name, size, config.norm_epsilon, norm_offset)
                if head_norms
                else None
            )

        return cls(
            query=project("q_proj", config.heads * (2 if gated else 1)),
            key=project_kv("k_proj"),
            value=project_kv("v_proj"),
            output=Linear.declare(
                scope / "o_proj", hidden, config.heads * size, split=1, bias=output_bias
            ),
            query_norm=norm("q_norm"),
            key_norm=norm("k_norm"),
            heads=config.heads,
            kv_heads=len(channels) // size,
            head_size=size,
            window=config.window(layer),
            mesh=scope.mesh,
        )

    def empty_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> KeyValues:
        shape = (rows, self.kv_heads, capacity, self.head_size)
        return KeyValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def keys_and_values(self, x: Array, rotation: Rotation) -> KeyValues:
        """From `[rows, *tokens, hidden]` to `[rows, kv_heads, *tokens, head_size]`."""
        keys, values = (
            project(x).reshape(*x.shape[:-1], self.kv_heads, -1)
            for project in (self.key, self.value)
        )
        keys = rotation(self.key_norm(keys) if self.key_norm else keys)
        return KeyValues(jnp.moveaxis(keys, -2, 1), jnp.moveaxis(values, -2, 1))

    def __call__(self, x: Hidden, cache: KeyValues, block: Block) -> tuple[Hidden, KeyValues]:
        projected = self.query(x).reshape(*x.shape[:-1], self.heads, -1)
        query, gate = jnp.split(projected, [self.head_size], axis=-1)
        query = block.rotation(self.query_norm(query) if self.query_norm else query)
        own = self.keys_and_values(x, block.rotation)
        attended = tree_attention(
            jnp.moveaxis(query, -2, 1),
            own,
            cache,
            block.mask.replace(window=self.window),
            implementation=block.attention,
            mesh=self.mesh,
        )
        attended = jnp.moveaxis(attended, 1, -2)
        if gate.size:
            attended *= jax.nn.sigmoid(gate)
        return self.output(attended.reshape(*x.shape[:-1], -1)), own

    def commit(self, cache: KeyValues, pending: KeyValues, path: Path) -> KeyValues:
        return jax.tree.map(
            lambda old, new: path.write(old, path.gather(new[:, :, 0], axis=2), axis=2),
            cache,
            pending,
        )


class Layer(struct.PyTreeNode):
    """A pre-norm residual layer."""

    mixer_norm: RmsNorm
    mixer: Mixer
    mlp_norm: RmsNorm
    mlp: FeedForward
    mesh: Mesh = static()
    around_mixer: Wrapper | None = None
    around_mlp: Wrapper | None = None

    @classmethod
    def declare(
        cls,
        scope: Scope,
        config: StackConfig,
        mixer: Mixer,
        mlp: FeedForward,
        norm_offset: float = 0.0,
    ) -> "Layer":
        before, after = (
            RmsNorm.declare(scope / name, config.hidden_size, config.norm_epsilon, norm_offset)
            for name in ("input_layernorm", "post_attention_layernorm")
        )
        return cls(before, mixer, after, mlp, scope.mesh)

    # Under `jit`, layers of one kind are traced and lowered once, not once each.
    @jax.jit
    def __call__(self, x: Hidden, cache: Any, block: Block) -> tuple[Hidden, Any]:
        inner, finish = _wrap(self.around_mixer, self.mixer_norm(x))
        mixed, pending = self.mixer(inner, cache, block)
        x = constrain(x + finish(mixed), self.mesh, DATA)
        inner, finish = _wrap(self.around_mlp, self.mlp_norm(x))
        return constrain(x + finish(self.mlp(inner)), self.mesh, DATA), pending
