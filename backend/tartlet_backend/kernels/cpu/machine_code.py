"""Writes functions in LLVM's own language, and compiles them for a processor.

Numba's one compiled program can't hold a variant for each layout of weights. These are compiled
when a model needs them, and it calls them by their addresses.
"""

import platform
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba.core import cgutils

from tartlet_backend.kernels.cpu.simd import splat

Value = Any  # One of llvmlite, which has no annotations.
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32 = ir.FloatType()
Vector = ir.VectorType


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    @staticmethod
    def of_this_machine() -> "Target":
        features = binding.get_host_cpu_features().flatten()
        return Target(binding.get_process_triple(), binding.get_host_cpu_name(), features)

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


class Code(ir.IRBuilder):  # type: ignore[misc]
    """A *place* is a pointer to bytes, and then offsets. Each is a number, or (count, size)."""

    def at(self, pointer: Value, *offsets: Any) -> Value:
        for offset in offsets:
            count, size = offset if isinstance(offset, tuple) else (offset, 1)
            count, size = (I64(x) if isinstance(x, int) else x for x in (count, size))
            pointer = self.gep(pointer, [self.mul(count, size)])
        return pointer

    def read(self, kind: Any, *place: Any) -> Value:
        return self.load(self.bitcast(self.at(*place), kind.as_pointer()), align=1)

    def write(self, value: Value, *place: Any) -> None:
        self.store(value, self.bitcast(self.at(*place), value.type.as_pointer()), align=1)

    def spread(self, kind: Any, lanes: int, *place: Any) -> Value:
        """Four bytes, in each of so many lanes."""
        return self.bitcast(splat(self, self.read(I32, *place), lanes), kind)

    def variable(self, value: Value) -> Value:
        return cgutils.alloca_once_value(self, value)

    def loop(self, count: Any) -> Any:
        return cgutils.for_range(self, I64(count) if isinstance(count, int) else count)

    def intrinsic(self, name: str, result: Any, *values: Value) -> Value:
        kind = ir.FunctionType(result, [value.type for value in values])
        return self.call(cgutils.get_or_insert_function(self.module, kind, f"llvm.{name}"), values)

    def prefetch(self, *place: Any) -> None:
        self.intrinsic("prefetch.p0", ir.VoidType(), self.at(*place), I32(0), I32(3), I32(1))

    def pick(self, vector: Value, lanes: Sequence[int], second: Value = None) -> Value:
        other = vector if second is None else second
        return self.shuffle_vector(vector, other, Vector(I32, len(lanes))(list(lanes)))

    def reduce(self, operation: str, integers: Value) -> Value:
        return self.intrinsic(f"vector.reduce.{operation}.v{integers.type.count}i32", I32, integers)


class Function(NamedTuple):
    """It takes some pointers and then some integers, and returns nothing."""

    write: Callable[..., None]  # Gets a `Code`, and the arguments.
    pointers: int
    integers: int = 0


def assembly(functions: Sequence[Function], target: Target) -> str:
    """To look at, also for another machine."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = _machine(target)
    return str(machine.emit_assembly(_module(functions, machine)))


def compile_here(functions: Sequence[Function]) -> list[int]:
    """Their addresses, which last as long as the process."""
    machine = _machine(Target.of_this_machine())
    engine = binding.create_mcjit_compiler(_module(functions, machine), machine)
    engine.finalize_object()
    _engines().append(engine)
    return [engine.get_function_address(f"function_{n}") for n in range(len(functions))]


@cache
def _engines() -> list[Any]:
    return []


def _machine(target: Target) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    # As in Numba: on x86, code that is compiled while it runs must not be relocatable.
    relocation = "static" if platform.machine() == "x86_64" else "default"
    return binding.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc=relocation, codemodel="jitdefault", jit=True
    )


def _module(functions: Sequence[Function], machine: Any) -> Any:
    module = ir.Module()
    module.triple = machine.triple
    for number, (write, pointers, integers) in enumerate(functions):
        kind = ir.FunctionType(ir.VoidType(), [I8.as_pointer()] * pointers + [I64] * integers)
        function = ir.Function(module, kind, f"function_{number}")
        code = Code(function.append_basic_block())
        write(code, *function.args)
        code.ret_void()
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    # The code is already unrolled and in vectors. More passes would only take time.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, binding.create_pass_builder(machine, binding.PipelineTuningOptions(2)))
    return parsed
