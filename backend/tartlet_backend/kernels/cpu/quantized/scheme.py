"""How one layout is multiplied with one instruction set, and where its numbers lie."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch

from tartlet_backend.checkpoint.layouts import RUN, Layout
from tartlet_backend.kernels.cpu.instructions import FP4_ZERO, InstructionSet


@dataclass(frozen=True)
class Scheme:
    """A *record* is one block of one row of inputs, rounded. It holds, in this order:

    - a signed byte for each input (for FP8 a float32, and nothing else);
    - for each stretch a *start* of 32 bits: what the layout's zero takes from its sum;
    - for each group the sum of its bytes, in 16 bits, which the minimums multiply;
    - a float32 scale.
    """

    layout: Layout
    instructions: InstructionSet

    @property
    def zero(self) -> int:
        return FP4_ZERO if self.layout.values == "fp4" else self.layout.zero

    @property
    def shift(self) -> int:
        """Products of 8 bits by 8 lose so many bits before they go into a short sum."""
        return 3 if self.instructions.has_short_sums and self.layout.bits == 8 else 0

    @property
    def stretch(self) -> int:
        """The inputs in one sum, before it is multiplied or widened.

        A lane has two short sums, each for half of them. 16 inputs of up to 127 times weights of
        up to 16 just fit in 16 bits, as do weights of up to 128 after the `shift`. Larger weights
        take half as many inputs. A sum may wrap on the way, as only its last value counts.
        """
        largest = max(self.zero, 2**self.layout.bits - 1 - self.zero) >> self.shift
        overflows = self.instructions.has_short_sums and largest > 16
        return RUN // 2 if overflows or self.layout.group < RUN else RUN

    @property
    def groups(self) -> int:
        return self.layout.block // self.layout.group

    @property
    def starts_at(self) -> int:
        return self.layout.block

    @property
    def sums_at(self) -> int:
        return self.starts_at + 4 * (self.layout.block // self.stretch) * bool(self.zero)

    @property
    def scale_at(self) -> int:
        return self.sums_at + 2 * (self.groups + self.groups % 2) * self.layout.has_minimums

    @property
    def record_bytes(self) -> int:
        return 4 * self.layout.block if self.layout.values == "fp8" else self.scale_at + 4

    @cached_property
    def plane_bytes(self) -> dict[str, int]:
        """In one block of a panel."""
        return {
            name: count * getattr(torch, dtype).itemsize * self.instructions.columns
            for name, (count, dtype) in self.layout.planes.items()
        }

    @cached_property
    def plane_at(self) -> dict[str, int]:
        return dict(
            zip(self.plane_bytes, accumulate([0, *self.plane_bytes.values()]), strict=False)
        )

    @property
    def block_bytes(self) -> int:
        return sum(self.plane_bytes.values())
