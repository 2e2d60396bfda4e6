"""A user's function that runs within the model's steps."""

import inspect
from collections.abc import Callable, Generator
from importlib import import_module
from typing import Any

from tartlet_sdk import _check, _trace, _wit
from tartlet_sdk._at import At, Types
from tartlet_sdk._errors import InvalidArgument
from tartlet_sdk._trace import Builder, mistake
from tartlet_sdk._values import NO_NUMBERS, Traced, apply

MAX_NAME = 64


class Hook(_wit.Immutable):
    """Get one from `Hook.logits` or `Hook.residual`, and give it to a `Context`.

    Its function is written for one token, with `at` and `xp`. It is traced when a context first
    gets the hook, and never called in a step.
    """

    def __init__(
        self, layer: int | None, function: Callable[..., Any], parameters: dict[str, Any]
    ) -> None:
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise InvalidArgument("a hook takes a plain function, such as `def mine(at): ...`.")
        self._layer = layer
        self._function = function
        self._parameters = parameters
        named = getattr(function, "func", function)  # It may be a `partial`.
        self._name: str = getattr(named, "__name__", type(named).__name__)[:MAX_NAME]

    @classmethod
    def logits(cls, function: Callable[..., Any], /, **parameters: Any) -> "Hook":
        """Runs at each readout, after penalties, bias and masks, and before the temperature.

        It returns new logits or None. After `token, logprob = yield logits`, the draw is made.
        """
        return cls(None, function, parameters)

    @classmethod
    def residual(cls, layer: int, function: Callable[..., Any], /, **parameters: Any) -> "Hook":
        """Runs for every token on the output of a layer, and returns a new vector or None."""
        if not _check.is_integer(layer):
            raise InvalidArgument("the layer comes first, as in `Hook.residual(5, function)`.")
        _check.whole(abs(layer), "the layer")
        return cls(int(layer), function, parameters)

    def try_on(self, **inputs: Any) -> Any:
        """Runs it on NumPy, for one token, outside the sandbox. docs/hooks.md lists the inputs."""
        try:
            trial = import_module("tartlet.testing._hooks")
        except ImportError:
            message = "try_on needs NumPy, which the sandbox lacks. Call it in a test, or natively."
            raise InvalidArgument(message) from None
        return trial.try_on(self, **inputs)

    def __repr__(self) -> str:
        where = "the logits" if self._layer is None else f"layer {self._layer}"
        return f"<Hook {self._name} on {where}>"

    def _build(self, new_builder: Callable[[], Builder]) -> Any:
        """Traces it. Once more if the fill of a past has turned out unlike its record."""
        builder = new_builder()
        if misfits := self._trace(builder, {}):
            self._trace(builder := new_builder(), misfits)
        return builder

    def _trace(self, builder: Builder, known: Types) -> Types:
        at = At(builder.layers, known)
        token = _trace.current.set(_trace.Trace(self._name, builder))
        try:
            result = self._function(at, **self._parameters)
            if inspect.isgenerator(result):
                self._follow(result)
            else:
                self._give(result)
        except TypeError as error:  # Python's or NumPy's own, such as for `round(x)`.
            if Traced.__name__ not in str(error):
                raise
            raise mistake(NO_NUMBERS, _trace.users_line_in(error)) from error
        finally:
            _trace.current.reset(token)
        return at._misfits()

    def _follow(self, steps: Generator[Any, Any, Any]) -> None:
        try:
            first = next(steps)
        except StopIteration as end:
            return self._give(end.value)
        line = _line_of(steps)
        self._give(first, line)
        apply("draw", line=line)
        try:
            steps.send((apply("drawn_token"), apply("drawn_logprob")))
        except StopIteration as end:
            if end.value is None:
                return
            message = "after its `yield` the token is drawn, so a hook returns nothing there."
            raise mistake(message, self._line_of(end.value)) from None
        raise mistake("a hook may `yield` only once, as there is one draw.", _line_of(steps))

    def _give(self, result: Any, line: str = "") -> None:
        if result is not None:
            apply("result", result, line=line or self._line_of(result))

    def _line_of(self, result: Any) -> str:
        if isinstance(result, Traced):
            return result._line
        code = getattr(self._function, "__code__", None)
        return f"{code.co_filename}, line {code.co_firstlineno}" if code else ""


def _line_of(steps: Any) -> str:
    return f"{steps.gi_code.co_filename}, line {steps.gi_frame.f_lineno}"
