"""Chooses and downloads wheels for the guest's Python, with pip."""

import re
import subprocess
import sys
import zipfile
from email.parser import BytesHeaderParser
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from tartlet.errors import invalid

GUEST_PYTHON = "3.14"
_GUEST = {
    "implementation_name": "cpython",
    "implementation_version": f"{GUEST_PYTHON}.0",
    "os_name": "posix",
    "platform_machine": "wasm32",
    "platform_python_implementation": "CPython",
    "platform_release": "0.0.0",
    "platform_system": "wasi",
    "platform_version": "0.0.0",
    "python_full_version": f"{GUEST_PYTHON}.0",
    "python_version": GUEST_PYTHON,
    "sys_platform": "wasi",
}
_ARCHIVE = re.compile(r"\.(whl|zip|tar(\.\w+)?|t[gbxl]z)$", re.I)  # pip would build such a file.
# MarkupSafe and others work without their native part, but have no wheel without it. One platform
# serves all clients, so that all make the same bundle.
_LINUX = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(39, 4, -1))]


def download_wheels(dependencies: list[str], scratch: Path) -> list[Path]:
    named = [_parse(text, "`dependencies`") for text in dependencies]
    roots = [each for each in named if _applies(each, "")]
    asked = set(map(_without_marker, roots))
    # pip judges markers by the Python that runs it. So what it brings is judged again for the
    # guest, and it is asked once more if something lacks.
    while asked:
        folder = scratch / f"round-{len(asked)}"
        if failure := _pip_download(sorted(asked), _LINUX, folder):
            raise invalid(
                f"pip cannot get {', '.join(dependencies)} for Python {GUEST_PYTHON}: {failure} "
                "Check the names, the versions and the network. A package without a wheel is not "
                "built: make one with `pip wheel`, and name its folder in PIP_FIND_LINKS."
            )
        wheels = {parse_wheel_filename(path.name)[0]: path for path in folder.glob("*.whl")}
        needed, lacking = _follow(roots, {str(name): path for name, path in wheels.items()})
        if not lacking:
            return [_purest(wheel, scratch) for wheel in sorted(needed)]
        if lacking <= asked:
            raise invalid(f"pip gave no wheel of {min(lacking)}. Check pip's configuration.")
        asked |= lacking
    return []


def _parse(text: str, where: str) -> Requirement:
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        example = "such as 'sympy' or 'lark>=1.2'"
        raise invalid(f"{text!r} in {where} is not a requirement, {example}.") from None
    if requirement.url or _ARCHIVE.search(requirement.name):
        raise invalid(
            f"{text!r} in {where} is a file or a URL, and only names are taken. "
            "For a wheel of your own, give its name, and its folder in PIP_FIND_LINKS."
        )
    return requirement


def _applies(requirement: Requirement, extra: str) -> bool:
    return not requirement.marker or requirement.marker.evaluate(_GUEST | {"extra": extra})


def _without_marker(requirement: Requirement) -> str:
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return f"{requirement.name}{extras}{requirement.specifier}"


def _follow(roots: list[Requirement], wheels: dict[str, Path]) -> tuple[set[Path], set[str]]:
    """The wheels that the guest needs, and the requirements that none of them meets."""
    seen: set[tuple[Path, str]] = set()
    lacking = set()
    waiting = list(roots)
    while waiting:
        requirement = waiting.pop()
        wheel = wheels.get(canonicalize_name(requirement.name))
        if not wheel or not _meets(wheel, requirement):
            lacking.add(_without_marker(requirement))
            continue
        for extra in ("", *requirement.extras):
            if (wheel, extra) not in seen:
                seen.add((wheel, extra))
                waiting += _requirements_of(wheel, extra)
    return {wheel for wheel, _ in seen}, lacking


def _meets(wheel: Path, requirement: Requirement) -> bool:
    return requirement.specifier.contains(parse_wheel_filename(wheel.name)[1], prereleases=True)


def _requirements_of(wheel: Path, extra: str) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        names = (name for name in archive.namelist() if name.count("/") == 1)
        metadata = archive.read(next(n for n in names if n.endswith(".dist-info/METADATA")))
    texts = map(str, BytesHeaderParser().parsebytes(metadata).get_all("Requires-Dist", []))
    return [_parse(text, wheel.name) for text in texts if _may_apply(text, extra)]


def _may_apply(text: str, extra: str) -> bool:
    """Old wheels have malformed requirements, mostly in extras that nobody asks for."""
    try:
        return _applies(Requirement(text), extra)
    except InvalidRequirement:
        return "extra" not in text or bool(extra and extra in text)


def _purest(wheel: Path, scratch: Path) -> Path:
    """The same release in pure Python, if it has such a wheel too."""
    name, version, _, tags = parse_wheel_filename(wheel.name)
    if any(tag.platform == "any" for tag in tags):
        return wheel
    folder = scratch / f"pure-{name}"
    _pip_download(["--no-deps", f"{name}=={version}"], ["any"], folder)
    return next(folder.glob("*.whl"), wheel)


def _pip_download(words: list[str], platforms: list[str], folder: Path) -> str:
    """Returns what went wrong, or nothing."""
    if not find_spec("pip"):
        raise invalid(f"`dependencies` need pip. Run `{sys.executable} -m ensurepip`.")
    folder.mkdir()
    command = [sys.executable, "-P", "-m", "pip", "download", "--dest", str(folder), "--quiet"]
    command += ["--only-binary=:all:", "--no-input", "--disable-pip-version-check"]
    command += ["--implementation=cp", f"--python-version={GUEST_PYTHON}"]
    command += [f"--platform={platform}" for platform in platforms]
    done = subprocess.run(command + words, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode == 0:
        return ""
    lines = done.stderr.decode(errors="replace").strip().splitlines()
    errors = [line.removeprefix("ERROR: ") for line in lines if line.startswith("ERROR: ")]
    errors = [line for line in errors if not line.startswith("Ignored ")] or lines[-1:]
    return " ".join(f"{line[:300].rstrip('.')}." for line in errors[:3]) or "it failed."
