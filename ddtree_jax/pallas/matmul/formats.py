"""How each format's bits become bfloat16, a 32-bit word at a time.

A *word* holds neighbouring weights of one output, as the checkpoint stores them. A *pair* holds
two bfloat16 numbers. Of a word's `2 * n` weights, pair `i` gets weights `i` and `i + n`, since
those lie 16 bits apart and one mask takes both. The inputs are reordered to match.

Moved to the low end of bfloat16's exponent, a small float's bits read as its value over a power
of two, subnormal numbers included. A multiplication then corrects that, with no rounding.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

STEP_BYTES = 128
"""How many bytes of each output's codes one step of the kernel reads."""
SCALE_BYTES = 16
"""How many bytes of each output's scales one copy moves, which is the least that TMA can."""

CHUNK = 64
"""How many inputs are decoded at a time, while the tensor core takes the last ones."""

Word = Any
"""An int32: a register on a GPU, and an array in the interpreter."""
Fma = Callable[[Word, Word, Word], Word]
"""`a * b + c` for both halves of three pairs, rounded once. Any may be a constant."""


class Format(NamedTuple):
    """A weight format, as the kernel decodes it.

    Attributes:
        bits: The bits of one weight.
        decode: Given a word, its place among the eight of a thread's step, that thread's word of
            scales and an `Fma`, returns the word's pairs. None for a dtype that the GPU converts
            itself, whose inputs are not reordered.
        scale_steps: For how many steps `SCALE_BYTES` of scales last; 0 if the format has no group
            scales.
        gain: What the sums must be multiplied by.
    """

    name: str
    bits: int
    decode: Callable[[Word, int, Word, Fma], list[Word]] | None = None
    scale_steps: int = 0
    gain: float = 1.0

    @property
    def step(self) -> int:
        """How many inputs one step covers."""
        return STEP_BYTES * 8 // self.bits

    @property
    def pairs(self) -> int:
        """How many pairs one word decodes to."""
        return 16 // self.bits


class Codes(NamedTuple):
    """A stack of matrices, as the kernel reads it.

    Attributes:
        values: `[matrices, outputs, inputs]`, or as many bytes or words as hold them.
        scales: `[matrices, outputs, groups]`, if the format has `scale_steps`.
    """

    values: Any
    scales: Any = None


def _twice(half: Word) -> Word:
    """A word with the 16 bits of `half` in both of its halves."""
    if isinstance(half, int) and half >> 15:
        return half * 0x10001 - 2**32
    return half * 0x10001


def _power_of_two(exponent: int) -> int:
    return int(_twice((exponent + 127) << 7))


_MINUS_ONE, _MINUS_136 = _twice(0xBF80), _twice(0xC308)


def _fp8(word: Word, place: int, scales: Word, fma: Fma) -> list[Word]:
    return [
        fma(part & _twice(0x8000) | part >> 4 & _twice(0x07F0), _power_of_two(120), 0)
        for part in (word << 8, word)
    ]


def _block_fp8(word: Word, place: int, scales: Word, fma: Fma) -> list[Word]:
    """Decodes block-scaled FP8.

    The float32 scale is taken as a sum of two bfloat16 numbers, which keeps 15 of its bits.
    """
    high = _twice(scales >> 16 & 0xFFFF)
    unit = high & _twice(0xFF80)
    low = fma(fma(unit, _MINUS_ONE, unit | _twice(scales >> 9 & 0x7F)), _power_of_two(-7), 0)
    return [fma(pair, high, fma(pair, low, 0)) for pair in _fp8(word, place, scales, fma)]


def _fp4(word: Word) -> list[Word]:
    """Decodes eight FP4 codes to pairs whose values are 2 ** 126 times too small."""
    # One integer product makes two copies of a code: one for its magnitude, one for its sign.
    return [
        (part & _twice(0xF << low)) * (0x1040 >> low) & _twice(0x81C0)
        for part in (word, word >> 8)
        for low in (0, 4)
    ]


def _nvfp4(word: Word, place: int, scales: Word, fma: Fma) -> list[Word]:
    """Decodes NVFP4 exactly, but 2 ** 7 times too small, which the format's `gain` corrects.

    The largest scale times all of 2 ** 126 would overflow bfloat16.
    """
    scale = (scales >> 8 * (place // 2) & 0x7F) * _twice(1 << 4)
    scale = fma(fma(scale, _power_of_two(120), 0), _power_of_two(119), 0)
    return [fma(pair, scale, 0) for pair in _fp4(word)]


def _mxfp4(word: Word, place: int, scales: Word, fma: Fma) -> list[Word]:
    """Decodes MXFP4, whose scales are bare exponents, each held twice to match NVFP4's layout."""
    scale = (scales >> 8 * (place // 2) & 0xFF) * _twice(1 << 7)
    return [fma(fma(pair, _power_of_two(126), 0), scale, 0) for pair in _fp4(word)]


def _int4(word: Word, place: int, scales: Word, fma: Fma) -> list[Word]:
    """Decodes INT4 to pairs.

    A value is 128 plus the code, minus 136, times a bfloat16 scale that four words share.
    """
    scale = _twice(scales >> 16 * (place // 4) & 0xFFFF)
    raised = (part & _twice(0xF) | _power_of_two(7) for part in (word >> n for n in (0, 4, 8, 12)))
    return [fma(fma(pair, _power_of_two(0), _MINUS_136), scale, 0) for pair in raised]


BFLOAT16 = Format("bfloat16", 16)
INT8 = Format("int8", 8)
FP8 = Format("fp8", 8, _fp8)
BLOCK_FP8 = Format("block-fp8", 8, _block_fp8, scale_steps=4)
NVFP4 = Format("nvfp4", 4, _nvfp4, scale_steps=1, gain=2.0**7)
MXFP4 = Format("mxfp4", 4, _mxfp4, scale_steps=1)
INT4 = Format("int4", 4, _int4, scale_steps=1)
FORMATS = {each.name: each for each in (BFLOAT16, INT8, FP8, BLOCK_FP8, NVFP4, MXFP4, INT4)}
