"""Loads an inferlet from its source text, and explains its failures in terms of that text."""

import inspect
import linecache
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

from tartlet_sdk import _missing
from tartlet_sdk._errors import TartletError, from_kind

ENTRY = "__inferlet__"


class Program:
    """Also the finder and loader of the modules beside the entry file."""

    def __init__(self, sources: dict[str, str], folder: str = "") -> None:
        """Natively, `folder` is where the files are, with a final slash: debuggers need that."""
        self._sources = sources
        self._folder = folder
        self._entry = next(iter(sources))
        self._paths = {folder + path: path for path in sources}  # By the name in their code.
        self._modules = {ENTRY}
        self.is_one_file = len(sources) == 1

    def load(self) -> Callable[..., Any]:
        self._install()
        if not callable(main := getattr(self._run_entry(), "main", None)):
            end = len(self._sources[self._entry].rstrip().split("\n"))
            message = f"{self._entry}, line {end}: the file ends with no `async def main(...)`."
            raise from_kind("failed", message)
        if not inspect.iscoroutinefunction(main):
            line = getattr(getattr(main, "__code__", None), "co_firstlineno", 1)
            advice = "Call emit() in place of yield" if inspect.isasyncgenfunction(main) else ""
            cause = f"main must be an `async def` that returns. {advice}".strip()
            raise from_kind("failed", f"{self._entry}, line {line}: {cause}")
        return cast(Callable[..., Any], main)

    def unload(self) -> None:
        sys.meta_path.remove(self)
        for name in self._modules:
            sys.modules.pop(name, None)
        for file in self._paths:
            linecache.cache.pop(file, None)

    def explain(self, error: BaseException) -> tuple[str, str, str]:
        """The kind, one line, and a traceback of the inferlet's own frames."""
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        traceback.clear_frames(error.__traceback__)  # After a MemoryError, this makes room.
        report = traceback.TracebackException.from_exception(error, compact=True)
        self._keep_own_frames(report)
        where = (
            f"{report.stack[-1].filename}, line {report.stack[-1].lineno}: " if report.stack else ""
        )
        kind = "failed"
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        if isinstance(error, TartletError):
            kind = error.kind
            cause = str(error).removeprefix(self._folder)
            where = ""
        elif isinstance(error, SyntaxError) and (path := self._own_path(error.filename or "")):
            report.filename = path
            where = f"{report.filename}, line {error.lineno}: "
            cause = f"{type(error).__name__}: {error.msg}"
        elif not self._folder:
            cause = self._lack(error) or cause
        shown = report.stack or report.exceptions or isinstance(error, SyntaxError)
        return kind, where + cause, "".join(report.format()) if shown else ""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        # Natively, other code imports too, and must not be given the inferlet's json.py.
        if self._folder and (self.is_one_file or name in sys.stdlib_module_names):
            return None
        if spec := self._spec(name):
            self._modules.add(name)
        return spec

    def _spec(self, name: str) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            if path in self._sources:
                is_package = path.endswith("/__init__.py")
                return ModuleSpec(name, self, origin=path, is_package=is_package)  # type: ignore[arg-type]
        if any(path.startswith(f"{stem}/") for path in self._sources):
            return ModuleSpec(name, None, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """The default one will do."""

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        self._execute(module, module.__spec__.origin)

    def _install(self) -> None:
        for file, path in self._paths.items():
            self._cache_lines(file, self._sources[path])
        # Natively it goes before the installed packages, which the sandbox lacks.
        sys.meta_path.insert(0 if self._folder else len(sys.meta_path), self)

    def _cache_lines(self, file: str, source: str) -> None:
        linecache.cache[file] = len(source), None, [f"{x}\n" for x in source.split("\n")], file

    def _run_entry(self) -> ModuleType:
        module = sys.modules[ENTRY] = ModuleType(ENTRY)
        self._execute(module, self._entry)
        return module

    def _own_path(self, file: str) -> str | None:
        return self._paths.get(file)

    def _lack(self, error: BaseException) -> str | None:
        """What the sandbox lacks, if that is the error's cause."""
        cause = _missing.describe(error, "/inferlet")
        has_table = "\n# [tool.tartlet]" in self._sources[self._entry]
        return cause + _missing.NOT_BUNDLED if cause and has_table else cause

    def _execute(self, module: ModuleType, path: str) -> None:
        module.__file__ = file = self._folder + path
        exec(compile(self._sources[path], file, "exec", dont_inherit=True), vars(module))

    def _keep_own_frames(self, report: traceback.TracebackException) -> None:
        report.stack[:] = [frame for frame in report.stack if self._own_path(frame.filename)]
        for frame in report.stack:
            frame.filename = self._own_path(frame.filename) or frame.filename
        for inner in (report.__cause__, report.__context__, *(report.exceptions or ())):
            if inner:
                self._keep_own_frames(inner)
