"""What differs among processors: the width of a vector, and how bytes are multiplied."""

from typing import Literal, NamedTuple

from llvmlite import ir

from tartlet_backend.checkpoint.quantized import FP4_MAGNITUDES
from tartlet_backend.kernels.cpu.machine_code import I8, I16, I32, Code, Target, Value, Vector

FP4_ZERO = 12  # Is added to the doubled values of FP4, as weights go in as unsigned bytes.


class InstructionSet(NamedTuple):
    kind: Literal["avx2", "vnni", "portable"]
    lanes: int  # Of 32 bits.
    tall: int  # The most rows whose sums fit in the registers.

    @staticmethod
    def best_for(target: Target) -> "InstructionSet":
        if target.has("avx512vnni") and target.has("avx512bw"):
            return AVX512_VNNI
        return AVX_VNNI if target.has("avxvnni") else AVX2 if target.has("avx2") else PORTABLE

    @property
    def columns(self) -> int:
        """The outputs of a panel."""
        return 2 * self.lanes

    @property
    def has_short_sums(self) -> bool:
        """Without VNNI, products are fast only as long as they are summed in 16 bits."""
        return self.kind == "avx2"

    @property
    def sums(self) -> Value:
        """The type that `dot` adds to."""
        return Vector(I16, 2 * self.lanes) if self.has_short_sums else Vector(I32, self.lanes)

    def dot(self, code: Code, sums: Value, unsigned: Value, signed: Value, shift: int) -> Value:
        """Adds the products of two vectors of bytes, each to the sum that lies where it does."""
        if self.kind == "vnni":
            name = f"x86.avx512.vpdpbusd.{32 * self.lanes}"
            return code.intrinsic(name, self.sums, sums, unsigned, signed)
        both = [code.bitcast(each, Vector(I8, 4 * self.lanes)) for each in (unsigned, signed)]
        if self.kind == "portable":
            wide = Vector(I32, 4 * self.lanes)
            products = code.mul(code.zext(both[0], wide), code.sext(both[1], wide))
            return code.add(sums, _add_neighbours(code, _add_neighbours(code, products)))
        pairs = code.intrinsic("x86.avx2.pmadd.ub.sw", self.sums, *both)
        sums = code.add(sums, code.ashr(pairs, self.sums(shift)))
        # Empty assembly, without which LLVM reorders the additions and runs out of registers.
        return code.asm(ir.FunctionType(self.sums, [self.sums]), "", "=x,0", [sums], True)

    def dot_of_shorts(self, code: Code, left: Value, right: Value) -> Value:
        """Of the two numbers of 16 bits in each lane."""
        if self.kind == "portable":
            wide = Vector(I32, 2 * self.lanes)
            return _add_neighbours(code, code.mul(code.sext(left, wide), code.sext(right, wide)))
        name = "x86.avx512.pmaddw.d.512" if self.lanes == 16 else "x86.avx2.pmadd.wd"
        return code.intrinsic(name, Vector(I32, self.lanes), left, right)

    def fp4_values(self, code: Code, codes: Value) -> Value:
        """For each byte, doubled and with FP4_ZERO added."""
        kind = Vector(I8, 4 * self.lanes)
        given = code.bitcast(codes, kind)
        magnitudes = [FP4_MAGNITUDES >> 4 * n & 15 for n in range(8)]
        table = [FP4_ZERO + sign * magnitude for sign in (1, -1) for magnitude in magnitudes]
        if self.kind == "portable":
            values = kind(None)
            for number, value in enumerate(table):
                values = code.select(
                    code.icmp_signed("==", given, kind(number)), kind(value), values
                )
        else:
            name = "x86.avx512.pshuf.b.512" if self.lanes == 16 else "x86.avx2.pshuf.b"
            values = code.intrinsic(name, kind, kind(table * (self.lanes // 4)), given)
        return code.bitcast(values, codes.type)


AVX2 = InstructionSet("avx2", lanes=8, tall=4)
AVX_VNNI = InstructionSet("vnni", lanes=8, tall=4)
AVX512_VNNI = InstructionSet("vnni", lanes=16, tall=8)
PORTABLE = InstructionSet("portable", lanes=4, tall=4)


def _add_neighbours(code: Code, vector: Value) -> Value:
    count = vector.type.count
    return code.add(code.pick(vector, range(0, count, 2)), code.pick(vector, range(1, count, 2)))
