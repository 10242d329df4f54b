"""What the one who starts a server decides."""

import dataclasses

from ddtree_jax.settings import conform, within


@dataclasses.dataclass(frozen=True)
class Settings:
    """`ddtree serve --help` describes them."""

    served_model_name: str
    api_key: str | None = dataclasses.field(default=None, repr=False)
    batch_size: int = 32
    max_queue: int = within(256, 0)
    max_body_bytes: int = within(8 * 2**20, 1)
    default_max_tokens: int = within(1024, 1)
    system: str | None = None
    thinking: bool = False
    reasoning_end: str | None = None

    def __post_init__(self) -> None:
        conform(self)
