"""A short-lived process that compiles a component into the cache: the interpreter, or an upload."""

import base64
import contextlib
import os
import resource
import shutil
import sys
import time
from pathlib import Path

from filelock import FileLock

from tartlet import files
from tartlet.errors import TartletError
from tartlet.sandbox import bindings, cache
from tartlet.sandbox.wasm.engine import compile_component, surface_of
from tartlet.sandbox.wasm.shapes import check_inferlet
from tartlet.sandbox.wasm.wasi_types import with_more_wasi
from tartlet_backend.process import atomic, checksums
from tartlet_backend.process.parent_pipe import ParentPipe


def build_interpreter(target: Path) -> None:
    with FileLock(target.with_name("build.lock")):
        if checksums.is_intact(target):  # Another first run was quicker.
            return
        started = time.monotonic()
        cache.remove_unused()
        print("building the Python sandbox (once): 1/2 packing the interpreter", file=sys.stderr)
        scratch = target.with_name("build")
        shutil.rmtree(scratch, ignore_errors=True)
        wasm = componentize(scratch)
        shutil.rmtree(scratch)
        print("building the Python sandbox (once): 2/2 compiling it", file=sys.stderr)
        _publish(compile_component(wasm)[0], target)
        print(f"built the Python sandbox in {time.monotonic() - started:.0f} s", file=sys.stderr)


def compile_upload(wasm: bytes, target: Path, memory: int) -> None:
    with contextlib.suppress(ValueError):  # Not every system has this limit.
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    native, surface = compile_component(wasm)
    host = with_more_wasi(surface_of(cache.interpreter_path()))
    del host.imports[bindings.BUNDLES]
    check_inferlet(surface, host)
    _publish(native, target)


def componentize(scratch: Path, wrapper: str | None = None) -> bytes:
    """`wrapper` is the source of a module that gives the exports in place of `entry`."""
    import componentize_py  # type: ignore[import-untyped]

    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(cache.INTERPRETER, scratch / "app", ignore=ignore)
    shutil.copytree(cache.sdk_folder(), scratch / "app/tartlet_sdk", ignore=ignore)
    shutil.copytree(files.WIT, scratch / "wit/deps/inferlet")
    shutil.copy(cache.INTERPRETER / "interpreter.wit", scratch / "wit")
    # The tool adds the packages of the environment that it finds. Let it find an empty one.
    (scratch / "empty/lib/site-packages").mkdir(parents=True)
    os.environ["VIRTUAL_ENV"] = str(scratch / "empty")
    if wrapper:
        (scratch / "app/wrapper.py").write_text(wrapper, "utf-8")
    module = "wrapper" if wrapper else "entry"
    world = "standalone" if wrapper else "interpreter"
    sys.argv = ["componentize-py", "-q", "-d", "wit", "-w", world]
    sys.argv += ["componentize", "-p", "app", module]
    with contextlib.chdir(scratch):
        componentize_py.script()
    return (scratch / "index.wasm").read_bytes()


def _publish(native: bytes, target: Path) -> None:
    # Renamed into place, whole: running workers have these files mapped.
    with atomic.replacing(target) as partial:
        partial.write_bytes(native)
    checksums.write(target)


def main() -> None:
    parent = ParentPipe()
    job = parent.settings
    try:
        if "wasm" in job:
            compile_upload(base64.b64decode(job["wasm"]), Path(job["target"]), job["memory"])
        else:
            build_interpreter(Path(job["target"]))
    except TartletError as error:
        return parent.report(error=error.message)
    except OSError as error:
        return parent.report(error=f"cannot write compiled code: {error}. Set TARTLET_CACHE_DIR.")
    parent.report()


if __name__ == "__main__":
    main()
