"""An inferlet with `[tool.tartlet]`, in this process: its files in place, and its packages."""

import builtins
import io
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path, PurePosixPath
from types import CodeType, ModuleType
from typing import Any, ClassVar

from tartlet_sdk import _wit
from tartlet_sdk._program import ENTRY, Program

_TAKING_PATHS = [
    (builtins, "open"),
    (io, "open"),
    *((os, name) for name in ("stat", "lstat", "listdir", "scandir")),
]


class BundledProgram(Program):
    _imported_from: ClassVar[Path | None] = None

    def __init__(
        self, sources: dict[str, str], folder: str, files: list[str], packages: Path | None
    ) -> None:
        super().__init__(sources, folder)
        folders = {str(parent) for file in files for parent in PurePosixPath(file).parents}
        self._named = {*files, *folders} - {"."}
        self._packages = packages
        self._undo = ExitStack()

    def unload(self) -> None:
        super().unload()
        self._undo.close()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        """With real paths, which `importlib.resources` and `pkgutil` need."""
        stem = name.replace(".", "/")
        if name in sys.stdlib_module_names or not {stem, f"{stem}.py"} & self._named:
            return None
        spec = PathFinder.find_spec(name, [os.path.dirname(self._folder + stem)])
        if spec and spec.origin:
            if (path := self._own_path(spec.origin)) is None:
                return None
            spec.loader = _Loader(name, spec.origin, self._sources[path])
        elif "." not in name and getattr(PathFinder.find_spec(name), "origin", None):
            return None  # A folder of data doesn't hide a package.
        self._modules.add(name)
        return spec

    def _install(self) -> None:
        super()._install()
        for module, name in _TAKING_PATHS:
            self._undo.callback(setattr, module, name, function := getattr(module, name))
            setattr(module, name, self._redirected(function))
        if self._packages:
            self._change_packages(self._packages)
            # Last, since Tartlet runs here too, and needs its own versions with their native parts.
            sys.path.append(str(self._packages))
            self._undo.callback(sys.path.remove, str(self._packages))

    def _change_packages(self, packages: Path) -> None:
        """They stay imported from run to run, until a program may have other versions."""
        if packages != (previous := BundledProgram._imported_from):
            if previous:
                _forget(previous)
            _warn_of_other_versions(packages)
            BundledProgram._imported_from = packages

    def _run_entry(self) -> ModuleType:
        loader = _Loader(ENTRY, self._folder + self._entry, self._sources[self._entry])
        module = sys.modules[ENTRY] = ModuleType(ENTRY)
        module.__spec__ = ModuleSpec(ENTRY, loader, origin=loader.path)
        self._execute(module, self._entry)
        return module

    def _redirected(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A guest's paths start in the inferlet's folder, but the current one is the user's."""

        @wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            path = arguments[0] if arguments and "dir_fd" not in options else None
            is_named = isinstance(path, str | Path) and os.path.normpath(path) in self._named
            if is_named and _wit.find_native_run and _wit.find_native_run():
                arguments = os.path.join(self._folder, str(path)), *arguments[1:]
            return function(*arguments, **options)

        return call


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: str) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str | None) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)


def _warn_of_other_versions(packages: Path) -> None:
    for bundled in metadata.distributions(path=[str(packages)]):
        here = next(iter(metadata.distributions(name=bundled.name)), None)
        if here and here.version != bundled.version:
            warnings.warn(
                f"this Python's {bundled.name} {here.version} is used natively, where the sandbox "
                f"has {bundled.version}.",
                stacklevel=1,
            )


def _forget(packages: Path) -> None:
    for name, module in list(sys.modules.items()):
        spec = vars(module).get("__spec__") if isinstance(module, ModuleType) else None
        if spec and str(spec.origin).startswith(f"{packages}{os.sep}"):
            del sys.modules[name]
