"""Records operations once, and replays them for any number of rows.

A recording is a list of *segments*. A run of compiled operations is one segment, which needs no
Python between them. An operation that calls torch is a segment by itself, and is called again.
A *pause* divides a segment only in a step that has hooks there, and only if those need Python.
"""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tartlet_backend.hooks.step import StepHooks
from tartlet_backend.kernels.cpu import Instruction, NumbaKernels, assemble
from tartlet_backend.kernels.cpu.program import FIELDS
from tartlet_backend.kernels.cpu.spans import Spans
from tartlet_backend.kernels.operation import Recorded
from tartlet_backend.plan import Numbers

EXAMPLE_ROWS = 2  # With one, a tensor's stride between rows would be arbitrary.
# All that a compiled operation may ask of torch. None of it computes anything.
_HARMLESS = {"__get__", "__len__", "stride", "narrow", "empty"}
Segment = Callable[[int, Spans, StepHooks | None], None]


class _TorchCall(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # With an example for each recorded one.
    result: Tensor | None


class _Pause(NamedTuple):
    layer: int
    residual: Tensor
    update: Tensor | None


class _Compiled:
    """A segment of compiled operations, with the pauses before, between and after them."""

    def __init__(self, kernels: NumbaKernels, steps: list[Instruction | _Pause]) -> None:
        self._kernels = kernels
        self.instructions: list[Instruction] = []  # They keep their tensors alive.
        self._pauses: list[tuple[int, int, Any, Any]] = []  # Each after so many instructions.
        for step in steps:
            if isinstance(step, _Pause):
                # Between two layers, each call into torch would be slow.
                tensors = step.residual, step.update
                residual, update = (None if x is None else x.numpy() for x in tensors)
                self._pauses.append((len(self.instructions), step.layer, residual, update))
            else:
                self.instructions.append(step)
        self._table = assemble(self.instructions)

    def __call__(self, rows: int, prepared: Spans, hooks: StepHooks | None) -> None:
        if not (hooks and hooks.layers):
            self._kernels.run(self._table, rows, prepared)
        elif hooks.memo and self in hooks.memo:
            table, kept, _ = hooks.memo[self]
            hooks.repeat(kept)
            self._kernels.run(table, rows, prepared)
        else:
            self._run_with_hooks(rows, prepared, hooks)

    def _run_with_hooks(self, rows: int, prepared: Spans, hooks: StepHooks) -> None:
        waiting: list[Numbers] = []  # Parts of a table that has not run yet.
        arrays = []
        done = 0
        has_paused = False
        for end, layer, residual, update in self._pauses:
            if layer not in hooks.layers:
                continue
            waiting.append(self._table[done:end])
            done = end
            output = residual[:rows], None if update is None else update[:rows]
            if hooks.may_defer(layer):
                with self._kernels.hook_operations().deferring() as deferred:
                    hooks.after_layer(layer, *output)
                waiting.append(np.array([_padded(each) for each in deferred.instructions]))
                arrays.append(deferred.arrays)
            else:
                self._kernels.run(np.concatenate(waiting), rows, prepared)
                waiting.clear()
                has_paused = True
                hooks.after_layer(layer, *output)
        table = np.concatenate([*waiting, self._table[done:]])
        self._kernels.run(table, rows, prepared)
        if hooks.memo is not None and not has_paused:
            hooks.memo[self] = table, hooks.keep({pause[1] for pause in self._pauses}), arrays


def _padded(instruction: tuple[int, ...]) -> tuple[int, ...]:
    return instruction + (0,) * (FIELDS - len(instruction))


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.computed = False
        self.allocated: list[Tensor] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.computed |= func.__name__ not in _HARMLESS
        if func.__name__ == "empty":
            self.allocated.append(result)
        return result


class Replay(NamedTuple):
    inputs: list[Tensor]
    segments: list[Segment]
    output: Tensor

    def run(self, inputs: list[Tensor], prepared: Spans, hooks: StepHooks | None = None) -> Tensor:
        """The result lasts until the next run."""
        rows = len(inputs[0])
        for buffer, values in zip(self.inputs, inputs, strict=True):
            buffer[:rows] = values
        for segment in self.segments:
            segment(rows, prepared, hooks)
        return self.output[:rows]


class Recorder:
    """Give its `inputs` and `prepared` to operations, and then their result to `finish`."""

    def __init__(self, kernels: NumbaKernels, inputs: list[Tensor], prepared: Spans) -> None:
        """The arguments are examples, with EXAMPLE_ROWS rows."""
        self._kernels = kernels
        self._examples = [example.clone() for example in inputs]
        self._steps: list[Instruction | _TorchCall | _Pause] = []
        # The tensors that have a step's rows, by their memory. All others are the same each time.
        self._varying = {_memory(example): example for example in self._examples}
        self.inputs: list[Any] = [Recorded(example, self._record) for example in self._examples]
        self.prepared: Any = Recorded(prepared, self._record)

    def after_layer(self, layer: int, residual: Any, update: Any) -> None:
        """Notes a pause."""
        self._steps.append(
            _Pause(layer, residual.example, None if update is None else update.example)
        )

    def finish(self, output: Any, most_rows: int) -> Replay:
        buffers = self._assign_buffers(output.example, most_rows)

        def moved(x: Any) -> Any:
            if not isinstance(x, Tensor) or _memory(x) not in buffers:
                return x
            buffer = buffers[_memory(x)].view(x.dtype)
            offset = buffer.storage_offset() + x.storage_offset()
            return buffer.as_strided((most_rows, *x.shape[1:]), x.stride(), offset)

        segments: list[Segment] = []
        for is_torch, steps in groupby(self._steps, lambda step: isinstance(step, _TorchCall)):
            if is_torch:
                segments += [self._torch_segment(cast(_TorchCall, step), moved) for step in steps]
            else:
                parts = [getattr(step, "_make", tuple)(map(moved, step)) for step in steps]
                segments.append(_Compiled(self._kernels, parts))
        self._steps.clear()  # This object is in a cycle, and must not keep old weights alive.
        inputs = [moved(example) for example in self._examples]
        return Replay(inputs, segments, moved(output.example))

    def _record(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Recorded | None:
        examples = tuple(x.example if isinstance(x, Recorded) else x for x in arguments)
        with self._kernels.noting() as instructions, _Watcher() as watcher:
            result = function(*examples)
        if watcher.computed:
            if result is not None:
                result = result.clone(memory_format=torch.contiguous_format)
                self._varying[_memory(result)] = result
            self._steps.append(_TorchCall(function, examples, result))
        else:
            self._varying |= {_memory(tensor): tensor for tensor in watcher.allocated}
            self._steps += instructions
        return None if result is None else Recorded(result, self._record)

    def _torch_segment(self, call: _TorchCall, moved: Callable[[Any], Any]) -> Segment:
        arguments = list(map(moved, call.arguments))
        varying = [n for n, x in enumerate(call.arguments) if x is not arguments[n]]
        attending = [n for n, x in enumerate(call.arguments) if x is self.prepared.example]
        function = call.function
        target = moved(call.result)

        def segment(rows: int, prepared: Spans, hooks: StepHooks | None) -> None:
            given = arguments.copy()
            for n in varying:
                given[n] = arguments[n][:rows]
            for n in attending:
                given[n] = prepared
            result = function(*given)
            if target is not None:
                target[:rows] = result

        return segment

    def _assign_buffers(self, output: Tensor, most_rows: int) -> dict[int, Tensor]:
        """Parts of one arena. A part serves again once the last operation that uses it is over."""
        uses = [
            list(map(_memory, self._examples)),
            *(list(self._memories(step)) for step in self._steps),
            [_memory(output)],
        ]
        last_use = {memory: number for number, used in enumerate(uses) for memory in used}
        places: dict[int, range] = {}
        live: list[range] = []
        for number, used in enumerate(uses):
            for memory in used:
                if memory not in places:
                    size = self._varying[memory].nbytes // EXAMPLE_ROWS * most_rows
                    places[memory] = _first_gap(live, size + -size % 64)
                    live.append(places[memory])
            for memory in set(used):
                if last_use[memory] == number:
                    live.remove(places[memory])
        arena = torch.empty(max(place.stop for place in places.values()), dtype=torch.uint8)
        return {memory: arena[place.start : place.stop] for memory, place in places.items()}

    def _memories(self, step: Instruction | _TorchCall | _Pause) -> Iterator[int]:
        values = (*step.arguments, step.result) if isinstance(step, _TorchCall) else step
        tensors = (x for x in values if isinstance(x, Tensor))
        return (memory for memory in map(_memory, tensors) if memory in self._varying)


def _first_gap(taken: list[range], size: int) -> range:
    start = 0
    for place in sorted(taken, key=lambda place: place.start):
        if place.start - start >= size:
            break
        start = place.stop
    return range(start, start + size)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
