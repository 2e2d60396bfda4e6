"""JavaScript and TypeScript: jco bundles the source with the SDK, into an engine."""

import json
import shutil
from pathlib import Path

from tartlet import files
from tartlet.languages.tools import find_jco

SDK = Path(__file__).parent / "js_sdk"
_ENTRY = """import {{ world }} from "./sdk/world.ts";
export const {{ run, describe }} = world({name}, () => import({path}));
"""


def build(entry: Path, whole_folder: bool, scratch: Path) -> bytes:
    jco = find_jco(entry.parent)
    wit = scratch / "wit"
    target = scratch / "out.wasm"
    shutil.copytree(SDK, scratch / "sdk")
    if whole_folder:
        jco("guest-types", wit, "--quiet", "--out-dir", scratch / "types")
        (scratch / "types/earlier.d.ts").write_text(_earlier_types(wit))
    source = _ENTRY.format(name=json.dumps(entry.name), path=json.dumps(str(entry)))
    (scratch / "entry.js").write_text(source)
    jco(
        *("componentize", scratch / "entry.js", "--wit", wit, "--out", target),
        *("--bundle", "--bundle-config", Path(__file__).with_name("bundle.mjs")),
        *("--disable", "http", "fetch-event"),
        env={
            "TARTLET_BUILD_FOLDER": str(scratch),
            "TARTLET_BUILD_PROJECT": str(entry.parent),
            "TARTLET_BUILD_VERSIONS": " ".join(files.WIT_VERSIONS),
        },
    )
    return target.read_bytes()


def _earlier_types(wit: Path) -> str:
    """So that source which imports an earlier version still passes a type check."""
    *earlier, present = files.WIT_VERSIONS
    names = [f"tartlet:inferlet/{path.stem}" for path in sorted(wit.glob("*.wit"))]
    return "".join(
        f'declare module "{name}@{version}" {{ export * from "{name}@{present}"; }}\n'
        for name in names
        if not name.endswith("/world")
        for version in earlier
    )
