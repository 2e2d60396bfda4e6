"""Writes the function that moves one of GGUF's blocks, in each row of a panel, into the panel."""

from dataclasses import dataclass
from functools import cache

from llvmlite import ir

from tartlet_backend.checkpoint.blocks import FORMATS
from tartlet_backend.kernels.cpu.machine_code import I32, Code, Value
from tartlet_backend.kernels.cpu.quantized.scheme import Scheme


@dataclass
class _Word:
    """Its operators write instructions."""

    code: Code
    value: Value

    def __or__(self, other: "_Word") -> "_Word":
        return _Word(self.code, self.code.or_(self.value, other.value))

    def __and__(self, mask: int) -> "_Word":
        return _Word(self.code, self.code.and_(self.value, I32(mask)))

    def __xor__(self, mask: int) -> "_Word":
        return _Word(self.code, self.code.xor(self.value, I32(mask)))

    def __mul__(self, factor: int) -> "_Word":
        return _Word(self.code, self.code.mul(self.value, I32(factor)))

    def __lshift__(self, bits: int) -> "_Word":
        return _Word(self.code, self.code.shl(self.value, I32(bits))) if bits else self

    def __rshift__(self, bits: int) -> "_Word":
        return _Word(self.code, self.code.lshr(self.value, I32(bits))) if bits else self


def write_repacking(
    scheme: Scheme, code: Code, source: Value, target: Value, row_bytes: Value
) -> None:
    width = scheme.instructions.columns
    with code.loop(width) as each_row:
        block = code.at(source, (each_row.index, row_bytes))
        word = cache(lambda offset: _Word(code, code.read(I32, block, offset)))
        for name, numbers in FORMATS[scheme.layout].read(word).items():
            size = scheme.plane_bytes[name] // len(numbers) // width
            first = code.at(target, scheme.plane_at[name], (each_row.index, size))
            for place, number in enumerate(numbers):
                code.write(
                    code.trunc(number.value, ir.IntType(8 * size)), first, place * size * width
                )
