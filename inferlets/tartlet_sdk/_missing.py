"""Says how to add a module or a file that the sandbox lacks."""

import errno
import json
import posixpath
import sys
from collections.abc import Collection, Iterator

_TABLE = "under [tool.tartlet] in the entry file's `# /// script` block"
NOT_BUNDLED = (
    " This one has that table, but was sent as plain source. "
    "`tartlet run`, `tartlet upload` and the Python client send what it names, "
    "if its block opens with exactly `# /// script`."
)


def describe(error: BaseException, home: str) -> str | None:
    """`home` is where relative paths start."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        return _module(error.name)
    if not isinstance(error, OSError) or not isinstance(error.filename, str):
        return None
    if error.errno == errno.EROFS:
        return (
            f"cannot write {error.filename!r}: the sandbox's files can only be read. "
            "Return or emit the data, or put it in the store."
        )
    if error.errno != errno.ENOENT:
        return None
    path = posixpath.normpath(posixpath.join(home, error.filename))
    if not path.startswith(f"{home}/"):
        return (
            f"the sandbox has no file {error.filename!r}, and none can be written. It has only "
            f"files of the inferlet's own folder, named in `files` {_TABLE}."
        )
    name = path.removeprefix(f"{home}/")
    return (
        f"the sandbox has no file {name!r}, and none can be written. "
        f"To read it, add files = [{json.dumps(name, ensure_ascii=False)}] {_TABLE}."
    )


def native_module(error: BaseException, left_out: Collection[str]) -> str | None:
    """Packages often wrap the failure in an ImportError of their own."""
    for each in _import_errors(error):
        for name in (each.name, f"{each.name}.{getattr(each, 'name_from', '')}"):
            if name in left_out:
                return (
                    f"the module {name!r} is native code, which the sandbox can't run, so it was "
                    "left out. Use a package in pure Python, or do that work in the client."
                )
    return None


def _import_errors(error: BaseException | None) -> Iterator[ImportError]:
    seen = []
    while isinstance(error, ImportError) and error not in seen:
        seen.append(error)
        yield error
        error = error.__cause__ or error.__context__


def _module(name: str) -> str:
    top = name.partition(".")[0]
    cause = f"the sandbox has no module {name!r}."
    if top in sys.stdlib_module_names:
        return f"{cause} It has only a part of the standard library."
    if top in sys.modules:
        return f"{cause} Check its name, and the version of {top}."
    return (
        f'{cause} For a package in pure Python, add dependencies = ["{top}"] {_TABLE}, by its name '
        f'on PyPI. For a file of your own, add files = ["{top}.py"] there, or run a folder with a '
        "main.py."
    )
