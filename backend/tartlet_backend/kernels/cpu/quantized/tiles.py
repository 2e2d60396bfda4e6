"""Writes the functions that multiply a few rows of records by one panel.

A *strip* is the half of a panel that one vector holds, and a *cell* is a row and a strip.
"""

from collections.abc import Iterator
from itertools import product

from llvmlite import ir

from tartlet_backend.checkpoint.layouts import EACH_BYTE, RUN
from tartlet_backend.kernels.cpu.machine_code import F32, I8, I16, I32, I64, Code, Value, Vector
from tartlet_backend.kernels.cpu.quantized.scheme import Scheme
from tartlet_backend.kernels.cpu.simd import multiply_add

LINE = 64  # The bytes of a line of the cache.
STRIPS = (0, 1)
Cell = tuple[int, int]


def write_tile(
    scheme: Scheme,
    height: int,
    code: Code,
    records: Value,
    panel: Value,
    bias: Value,
    out: Value,
    ahead: Value,
    blocks: Value,
    out_stride: Value,
    advance: Value,
) -> None:
    """With each block it prefetches `advance` bytes, from `ahead` on."""
    lanes = scheme.instructions.lanes
    cells = list(product(range(height), STRIPS))
    biases = [code.read(Vector(F32, lanes), bias, 4 * lanes * strip) for strip in STRIPS]
    results = {(row, strip): code.variable(biases[strip]) for row, strip in cells}
    runs = scheme.layout.block // RUN
    lines = -(-scheme.block_bytes // runs // LINE)  # For each run.
    step = code.udiv(advance, I64(runs * lines))
    with code.loop(blocks) as each_block:
        first = code.at(records, (each_block.index, scheme.record_bytes))
        rows = [code.at(first, (blocks, row * scheme.record_bytes)) for row in range(height)]
        weights = code.at(panel, (each_block.index, scheme.block_bytes))
        kind = _FloatBlock if scheme.layout.values == "fp8" else _IntegerBlock
        block = kind(scheme, code, rows, weights)
        with code.loop(runs) as each_run:
            here = code.mul(each_run.index, I64(lines))
            for line in range(lines):
                code.prefetch(ahead, (each_block.index, advance), (here, step), (line, step))
            block.add_run(each_run.index)
        for cell, (left, right) in block.results():
            code.store(multiply_add(code, left, right, code.load(results[cell])), results[cell])
    for (row, strip), result in results.items():
        code.write(code.load(result), out, (row, out_stride), 4 * lanes * strip)


class _Block:
    """One block of a panel, and each row's record for it."""

    def __init__(self, scheme: Scheme, code: Code, records: list[Value], weights: Value) -> None:
        self._scheme = scheme
        self._layout = scheme.layout
        self._instructions = scheme.instructions
        self._code = code
        self._records = records
        self._weights = weights
        self._lanes = lanes = scheme.instructions.lanes
        self._integers = Vector(I32, lanes)
        self._floats = Vector(F32, lanes)
        zeros = (self._floats if self._layout.values == "fp8" else self._integers)(None)
        self._totals = {cell: code.variable(zeros) for cell in product(range(len(records)), STRIPS)}

    def _plane(self, name: str, kind: Value, number: Value, strip: int) -> Value:
        """A vector of one of its numbers."""
        size = self._scheme.plane_bytes[name] // self._layout.planes[name][0]
        place = self._scheme.plane_at[name], (number, size), strip * size // 2
        return self._code.read(Vector(kind, self._lanes), self._weights, *place)

    def _word(self, run: Value, number: int, strip: int) -> Value:
        code = self._code
        index = code.add(code.mul(run, I64(self._layout.bits)), I64(number))
        return self._plane("codes", I32, index, strip)

    def _scales(self, name: str, strip: int) -> Value:
        code = self._code
        if self._layout.scale_type == "float32":
            return self._plane(name, F32, 0, strip)
        bits = self._plane(name, I16, 0, strip)
        if self._layout.scale_type == "float16":
            return self._from_halves(bits)
        return code.bitcast(self._to_top(bits), self._floats)

    def _from_halves(self, bits: Value) -> Value:
        code = self._code
        if self._instructions.kind != "portable":
            return code.fpext(code.bitcast(bits, Vector(ir.HalfType(), self._lanes)), self._floats)
        # Without an instruction for it, LLVM would call a library that isn't there. The exponent
        # gets three more bits, and the product changes its bias from 15 to 127.
        moved = code.ashr(self._to_top(bits), self._integers(3))
        moved = code.and_(moved, self._integers(0x8FFFE000))
        return code.fmul(code.bitcast(moved, self._floats), self._floats(2.0**112))

    def _to_top(self, shorts: Value) -> Value:
        return self._code.shl(self._code.zext(shorts, self._integers), self._integers(16))


class _IntegerBlock(_Block):
    def add_run(self, run: Value) -> None:
        scheme = self._scheme
        code = self._code
        parts = RUN // scheme.stretch
        # Both nibbles of a word come in turn if they can, so that it needn't be kept.
        quads = [(0, 4, 1, 5, 2, 6, 3, 7)] if parts == 1 else [(0, 1, 2, 3), (4, 5, 6, 7)]
        for part, own in enumerate(quads):
            stretch = code.add(code.mul(run, I64(parts)), I64(part))
            sums = {cell: self._start(cell[0], stretch) for cell in self._totals}
            for quad in own:
                codes = [self._codes(run, quad, strip) for strip in STRIPS]
                for row, record in enumerate(self._records):
                    x = code.spread(self._integers, self._lanes, record, (run, RUN), 4 * quad)
                    for strip in STRIPS:
                        sums[row, strip] = self._instructions.dot(
                            code, sums[row, strip], codes[strip], x, scheme.shift
                        )
            group = code.udiv(stretch, I64(self._layout.group // scheme.stretch))
            for strip in STRIPS:
                multipliers = self._multipliers(group, strip)
                for row in range(len(self._records)):
                    if self._instructions.has_short_sums:
                        term = self._instructions.dot_of_shorts(code, sums[row, strip], multipliers)
                    else:
                        term = code.mul(sums[row, strip], multipliers)
                    total = self._totals[row, strip]
                    code.store(code.add(code.load(total), term), total)

    def results(self) -> Iterator[tuple[Cell, tuple[Value, Value]]]:
        """For each cell, two factors of what the block adds to it."""
        code = self._code
        for strip in STRIPS:
            scales = self._scales("scales", strip)
            for row, record in enumerate(self._records):
                total = code.sitofp(code.load(self._totals[row, strip]), self._floats)
                total = code.fmul(total, scales)
                if self._layout.has_minimums:
                    offsets = code.fneg(self._scales("offsets", strip))
                    total = multiply_add(code, self._minimums(record, strip), offsets, total)
                of_inputs = code.spread(self._floats, self._lanes, record, self._scheme.scale_at)
                yield (row, strip), (total, of_inputs)

    def _start(self, row: int, stretch: Value) -> Value:
        kind = self._instructions.sums
        if not self._scheme.zero:
            return kind(None)
        place = self._records[row], self._scheme.starts_at, (stretch, 4)
        return self._code.spread(kind, self._lanes, *place)

    def _codes(self, run: Value, quad: int, strip: int) -> Value:
        """Those for four inputs, one to a byte."""
        code = self._code
        bits = self._layout.bits
        if bits == 8:
            return self._word(run, quad, strip)
        codes = self._field(self._word(run, quad % 4, strip), 4 * (quad // 4), 4, to=0)
        if extra := bits - 4:
            word, first = divmod(quad * extra, 8)
            codes = code.or_(
                codes, self._field(self._word(run, 4 + word, strip), first, extra, to=4)
            )
        return self._instructions.fp4_values(code, codes) if self._layout.values == "fp4" else codes

    def _field(self, words: Value, first: int, bits: int, to: int) -> Value:
        """Moves some bits of each byte, and clears the others."""
        code = self._code
        move = code.lshr if first > to else code.shl
        moved = move(words, self._integers(abs(first - to)))
        return code.and_(moved, self._integers((2**bits - 1 << to) * EACH_BYTE))

    def _multipliers(self, group: Value, strip: int) -> Value:
        """In the type of the sums."""
        kind = self._instructions.sums
        if self._scheme.groups == 1:
            return kind(1 << self._scheme.shift)
        multipliers = self._plane("multipliers", I8, group, strip)
        each = kind.count // self._lanes
        repeated = self._code.pick(multipliers, [lane // each for lane in range(kind.count)])
        return self._code.sext(repeated, kind)

    def _minimums(self, record: Value, strip: int) -> Value:
        """The sum of each group's minimum times the sum of its inputs, two groups at a time."""
        code = self._code
        lanes = self._lanes
        shorts = Vector(I16, 2 * lanes)
        in_turn = [lane + lanes * second for lane in range(lanes) for second in (0, 1)]
        total = self._integers(None)
        for group in range(0, self._scheme.groups, 2):
            first = self._plane("minimums", I8, group, strip)
            is_last = group + 1 == self._scheme.groups
            second = first.type(None) if is_last else self._plane("minimums", I8, group + 1, strip)
            minimums = code.sext(code.pick(first, in_turn, second), shorts)
            sums = code.spread(shorts, lanes, record, self._scheme.sums_at + 2 * group)
            total = code.add(total, self._instructions.dot_of_shorts(code, minimums, sums))
        return code.sitofp(total, self._floats)


class _FloatBlock(_Block):
    """FP8 has too wide a range for integers, so it is widened to float32."""

    def add_run(self, run: Value) -> None:
        code = self._code
        with code.loop(RUN // 4) as each_quad:
            quad = code.add(code.mul(run, I64(RUN // 4)), each_quad.index)
            halves = [self._as_halves(self._plane("codes", I32, quad, strip)) for strip in STRIPS]
            for byte in range(4):
                own = range(byte * self._lanes, (byte + 1) * self._lanes)
                values = [self._from_halves(code.pick(each, own)) for each in halves]
                for (row, strip), total in self._totals.items():
                    place = self._records[row], (quad, 16), 4 * byte
                    x = code.spread(self._floats, self._lanes, *place)
                    code.store(multiply_add(code, values[strip], x, code.load(total)), total)

    def results(self) -> Iterator[tuple[Cell, tuple[Value, Value]]]:
        code = self._code
        for (row, strip), total in self._totals.items():
            scales = code.fmul(self._scales("scales", strip), self._floats(256.0))
            yield (row, strip), (code.load(total), scales)

    def _as_halves(self, words: Value) -> Value:
        """The bits of a float16 for each byte, input by input. Each is a 256th of its value."""
        code = self._code
        count = 4 * self._lanes
        shorts = Vector(I16, count)
        by_input = [4 * lane + byte for byte in range(4) for lane in range(self._lanes)]
        codes = code.pick(code.bitcast(words, Vector(I8, count)), by_input)
        return code.and_(code.shl(code.sext(codes, shorts), shorts(7)), shorts(0xBF80))
