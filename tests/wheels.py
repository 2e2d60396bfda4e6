"""Wheels in a folder, for pip to find without a network."""

import zipfile
from importlib import metadata

LINUX = "cp314-cp314-manylinux2014_x86_64"


def make(folder, name, version, files, *headers, tag="py3-none-any"):
    info = f"{name}-{version}.dist-info"
    lines = "Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *headers
    files = files | {
        f"{info}/METADATA": "\n".join(lines) + "\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        for path, data in files.items():
            wheel.writestr(path, data)


def repack(folder, name):
    """One that is installed here. Its native part, which no guest gets, stays this Python's."""
    installed = metadata.distribution(name)
    paths = [path for path in installed.files if path.parts[0] != ".." and path.suffix != ".pyc"]
    tag = LINUX if any(path.suffix == ".so" for path in paths) else "py3-none-any"
    filename = f"{name.replace('-', '_')}-{installed.version}-{tag}.whl"
    with zipfile.ZipFile(folder / filename, "w") as wheel:
        for path in paths:
            wheel.write(path.locate(), path.as_posix())
