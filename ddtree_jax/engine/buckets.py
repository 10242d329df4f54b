"""The batch sizes that an engine compiles its rounds for."""

import bisect
from typing import NamedTuple


class Buckets(NamedTuple):
    """For each kind of round, the numbers of rows in a shard that it has programs for."""

    drafted: tuple[int, ...]
    plain: tuple[int, ...]
    guided: tuple[int, ...]

    @classmethod
    def up_to(cls, rows: int) -> "Buckets":
        """The powers of two up to `rows`, so that a small batch has little padding."""
        sizes = tuple(min(1 << power, rows) for power in range((rows - 1).bit_length() + 1))
        return cls(sizes, sizes, sizes)

    def thinned(self) -> "Buckets":
        """A subset of the sizes that is small enough to compile in advance.

        Drafted rounds keep the most, since a padding row costs the drafter its full time and a
        plain step hardly any. Guided rounds keep few, since each is three programs.
        """
        return Buckets(_some(self.drafted, 6), _some(self.plain, 3), _some(self.guided, 3))

    def at_most(self, rows: int) -> "Buckets":
        return Buckets(*(tuple(size for size in sizes if size <= rows) for sizes in self))

    def holding(self, rows: int, free: bool, guided: bool) -> "Buckets":
        """The sizes that `rows` requests can need as they finish, if some are free or guided."""

        def used(sizes: tuple[int, ...]) -> tuple[int, ...]:
            return sizes[: bisect.bisect_left(sizes, rows) + 1]

        return Buckets(
            used(self.drafted) * free, used(self.plain) * free, used(self.guided) * guided
        )


def _some(sizes: tuple[int, ...], count: int) -> tuple[int, ...]:
    """At most `count` of the sizes, evenly spread from the first to the last."""
    return tuple(sorted({sizes[-(-n * (len(sizes) - 1) // (count - 1))] for n in range(count)}))
