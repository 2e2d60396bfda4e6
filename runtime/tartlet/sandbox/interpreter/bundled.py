"""Imports a bundle's modules, from the host's bytecode. This file runs inside the sandbox."""

import codecs
import gc
import json
import marshal
import os
import sys
import warnings
from binascii import a2b_base64
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from types import CodeType, ModuleType
from typing import Any

import preloaded  # type: ignore[import-not-found]
from filesystem import HOME, FileSystem  # type: ignore[import-not-found]

from tartlet_sdk import _missing
from tartlet_sdk._program import ENTRY, Program

PACKAGES = "/packages"


def marshalled(path: str, source: str) -> str:
    """As the WIT's `compile`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            code = _compile(path, a2b_base64(source))
        return marshal.dumps(code).decode("latin-1")
    except Exception:
        return ""


def _compile(path: str, source: bytes) -> CodeType:
    is_utf_16 = source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return compile(
        source.decode("utf-16") if is_utf_16 else source, path, "exec", dont_inherit=True
    )


class BundledProgram(Program):
    """Its modules are files on `sys.path`, as `importlib.resources` and `pkgutil` expect."""

    def __init__(self, plain: Program, bundle: Any, listing: str) -> None:
        super().__init__(plain._sources)
        contents = json.loads(listing)
        self._native = contents["native"]
        self._files = _Finder.files = FileSystem(contents["tree"], bundle.read)
        _Loader.bundle = bundle

    def _install(self) -> None:
        self._files.mount()
        self._cache_lines(f"{HOME}/{self._entry}", self._sources[self._entry])
        sys.argv = [self._entry]
        sys.path[:] = HOME, PACKAGES
        sys.path_hooks[:] = [_Finder]
        sys.path_importer_cache.clear()
        preloaded.make_way(
            name
            for name, node in self._files.folder(HOME).items()
            if (name.endswith(".py") if isinstance(node, int) else "__init__.py" in node)
        )

    def _run_entry(self) -> ModuleType:
        spec = _spec(ENTRY, f"{HOME}/{self._entry}")
        module = sys.modules[ENTRY] = module_from_spec(spec)
        assert spec.loader
        spec.loader.exec_module(module)
        return module

    def _own_path(self, file: str) -> str | None:
        return file.removeprefix(f"{HOME}/") if file.startswith(f"{HOME}/") else None

    def _lack(self, error: BaseException) -> str | None:
        if isinstance(error, FileNotFoundError) and os.path.isfile(str(error.filename)):
            return f"{error.filename!r} has no descriptor in the sandbox. Read it with open()."
        return _missing.native_module(error, self._native) or _missing.describe(error, HOME)


class _Loader(SourceFileLoader):
    bundle: Any

    def exec_module(self, module: ModuleType) -> None:
        # A package's import makes many objects and little garbage.
        if pauses := gc.isenabled() and self.path.startswith(PACKAGES):
            gc.disable()
        try:
            super().exec_module(module)
        finally:
            if pauses:
                gc.enable()

    def get_code(self, fullname: str | None) -> CodeType:
        if code := self.bundle.code(self.path):
            return marshal.loads(code.encode("latin-1"))  # type: ignore[no-any-return]
        return _compile(self.path, self.get_data(self.path))

    def get_data(self, path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()


class _Finder(FileFinder):
    """The stock one would ask for the status of several files at each import."""

    files: FileSystem

    def __init__(self, path: str) -> None:
        try:
            self._folder = self.files.folder(path or ".")
        except OSError:
            raise ImportError("not a folder of the bundle", path=path) from None
        super().__init__(self.files.find(path or ".")[0])

    def find_spec(self, fullname: str, target: object = None) -> ModuleSpec | None:
        name = fullname.rpartition(".")[2]
        path = f"{self.path}/{name}"
        is_folder = isinstance(self._folder.get(name), dict)
        if is_folder and "__init__.py" in self._folder[name]:
            return _spec(fullname, f"{path}/__init__.py", [path])
        if f"{name}.py" in self._folder:
            return _spec(fullname, f"{path}.py")
        if not is_folder:
            return None
        spec = ModuleSpec(fullname, None)
        spec.submodule_search_locations = [path]
        return spec


def _spec(name: str, path: str, folders: list[str] | None = None) -> ModuleSpec:
    loader = _Loader(name, path)
    spec = spec_from_file_location(name, path, loader=loader, submodule_search_locations=folders)
    assert spec
    return spec
