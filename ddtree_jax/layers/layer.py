"""The residual layer that targets and drafters share.

Activations are `[rows, blocks, nodes, hidden]`, as `ops.attention.mask` defines those axes, or
`[groups, 1, tokens, hidden]` if the mask says that tokens are flat. A forward pass only reads the
caches. It returns what each node would add to them, and a cache's `commit` then adds the nodes of
one path.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, Self

import jax
from flax import struct
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ddtree_jax.layers.config import StackConfig
from ddtree_jax.layers.linear import Linear, Projections
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.rope import Rope, Rotation
from ddtree_jax.layers.skeleton import Scope, static
from ddtree_jax.ops.attention.mask import TreeMask
from ddtree_jax.ops.mesh import DATA, constrain

Hidden = Float[Array, "rows blocks nodes hidden"]


class Block(struct.PyTreeNode):
    """What every layer of one forward pass is told about the nodes.

    Attributes:
        rotations: The rotations for the nodes' positions, computed once for each RoPE that some
            layer uses.
        attention: The name of the implementation of attention.
        chosen: The keys that an earlier layer's indexer chose for each node.
    """

    mask: TreeMask
    rotations: Mapping[Rope, Rotation]
    attention: str = static()
    chosen: Int[Array, "rows blocks nodes count"] | None = None

    @classmethod
    def of(cls, mask: TreeMask, layers: Iterable["Layer"], attention: str) -> Self:
        ropes = {rope for layer in layers for rope in layer.mixer.ropes}
        positions = mask.pack(mask.positions, axis=2)
        return cls(mask, {rope: rope.at(positions) for rope in sorted(ropes)}, attention)


class Mixer(struct.PyTreeNode):
    """The sublayer through which a node sees earlier tokens: attention or a recurrent layer."""

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return ()

    @property
    def attention_heads(self) -> tuple[int, int, int] | None:
        """The query heads, KV heads and head size on one device, or None if it has no attention."""
        return None

    def empty_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> Any:
        raise NotImplementedError

    def decoding_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> Any:
        """An empty cache for decoding, where a forward pass follows the last committed token.

        Unlike `empty_cache`, it need not keep the positions before a sliding window.
        """
        return self.empty_cache(rows, capacity, dtype)

    def __call__(
        self, x: Hidden, cache: Any, block: Block, norm: RmsNorm | None, residual: Hidden | None
    ) -> tuple[Hidden, Any]:
        """Returns `residual + sublayer(norm(x))`, and the nodes' entries for the cache's `commit`.

        The norm and the residual are passed in so that they can be fused into the first and last
        matmuls.
        """
        raise NotImplementedError

    def hand_on(self, block: Block, pending: Any) -> tuple[Block, Any]:
        """Moves whatever later layers need from `pending` into the block that they are given."""
        return block, pending


class FeedForward(Protocol):
    def __call__(self, x: Hidden, norm: RmsNorm | None, residual: Hidden | None) -> Hidden: ...


class Wrapper(Protocol):
    """A transform of a sublayer's input, which also returns a transform for its output."""

    def __call__(self, x: Hidden) -> tuple[Hidden, Callable[[Hidden], Hidden]]: ...


def swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up


class Mlp(struct.PyTreeNode):
    """A gated MLP, from `hidden` channels through `size` and back.

    Attributes:
        activation: Takes the output of each part of `gate_and_up`.
    """

    gate_and_up: Projections
    down: Linear
    activation: Callable[..., Array] = static(default=swiglu)

    @classmethod
    def declare(cls, scope: Scope, hidden: int, size: int, bias: bool = False) -> Self:
        gate, up = (
            Linear.declare(scope / name, size, hidden, split=0, bias=bias)
            for name in ("gate_proj", "up_proj")
        )
        down = Linear.declare(scope / "down_proj", hidden, size, split=1, bias=bias)
        return cls(Projections.of(gate, up), down)

    def __call__(
        self, x: Array, norm: RmsNorm | None = None, residual: Array | None = None
    ) -> Float[Array, "*tokens hidden"]:
        if (whole := self.gate_and_up.whole) and self.activation is swiglu:
            return self.down(whole(x, norm=norm, gated=True), residual=residual)
        return self.down(self.activation(*self.gate_and_up(x, norm)), residual=residual)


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
        with jax.named_scope("attention"):
            if self.around_mixer is None:
                x, pending = self.mixer(x, cache, block, self.mixer_norm, x)
            else:
                inner, finish = self.around_mixer(self.mixer_norm(x))
                mixed, pending = self.mixer(inner, cache, block, None, None)
                x += finish(mixed)
        x = constrain(x, self.mesh, DATA)
        with jax.named_scope("mlp"):
            if self.around_mlp is None:
                x = self.mlp(x, self.mlp_norm, x)
            else:
                inner, finish = self.around_mlp(self.mlp_norm(x))
                x += finish(self.mlp(inner, None, None))
        return constrain(x, self.mesh, DATA), pending
