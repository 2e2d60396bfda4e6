"""An inferlet's files and packages: what goes up, what a guest sees, and what is compiled once."""

import asyncio
import gzip
import hashlib
import io
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import wheels
from stack import ROOT, TESTS, cli, serve
from tartlet import Client, TartletError, testing
from tartlet.bundles import archive
from tartlet.bundles.resolver import GUEST_PYTHON
from tartlet.daemon.auth.key_file import KeyFile
from tartlet.program import Program, read_program
from tartlet.sandbox import bytecode, cache
from tartlet_sdk import spawn

JOBS = ROOT / "benchmarks/inferlets/package_jobs.py"
SIX = ["sympy", "networkx", "jinja2", "lark", "pyparsing", "more-itertools"]
NOTHING = "async def main(): ...\n"
MODEL = testing.ScriptedModel.answering("")


def table(**keys):
    lines = [f"# {key} = {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()]
    return "\n".join(["# /// script", "# [tool.tartlet]", *lines, "# ///", ""])


def write(folder, files):
    for name, data in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return folder


def members(path, prefix="inferlet/"):
    names = zipfile.ZipFile(io.BytesIO(read_program(path).body)).namelist()
    return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}


def failure(function, *arguments, **options):
    with pytest.raises(TartletError) as error:
        function(*arguments, **options)
    return error.value


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    for name in [*SIX, "mpmath", "markupsafe"]:
        wheels.repack(folder, name)
    tart = {
        "tart/__init__.py": "import crust, filling\n",
        "tart/recipe.txt": "flour",
        "tart-1.0.data/purelib/spoon.py": "",
        "tart-1.0.data/scripts/bake": "",
        "tart-1.0.dist-info/entry_points.txt": "[ovens]\nhot = crust:KIND\n",
    }
    needs = [
        "crust",
        "filling; python_version >= '3.14' and sys_platform == 'wasi'",
        "tin; sys_platform != 'wasi'",
        "cream; extra == 'rich'",
    ]
    headers = "Provides-Extra: rich", *(f"Requires-Dist: {each}" for each in needs)
    wheels.make(folder, "tart", "1.0", tart, *headers)
    wheels.make(folder, "tart", "2.0", {}, "Requires-Python: <3.14")
    wheels.make(folder, "crust", "1.0", {"crust.py": "KIND = 'pure'"})
    wheels.make(folder, "crust", "1.0", {"crust.abi3.so": ""}, tag=wheels.LINUX)
    for version in ("1.0", "2.0"):
        wheels.make(folder, "tin", version, {"tin.py": f"VERSION = {version!r}"})
    for name in ("filling", "cream"):
        wheels.make(folder, name, "1.0", {f"{name}.py": ""})
    wrapping = "try:\n from . import _core\nexcept ImportError:\n raise ImportError('Reinstall.')"
    oven = {"oven/__init__.py": wrapping, "oven/_core.cpython-314-x86_64-linux-gnu.so": "ELF"}
    wheels.make(folder, "oven", "1.0", oven | {"oven.libs/libheat.so.5": ""}, tag=wheels.LINUX)
    write(folder, {"raw-1.0/setup.py": f"open({str(folder / 'built')!r}, 'w')"})
    with tarfile.open(folder / "raw-1.0.tar.gz", "w:gz") as source:
        source.add(folder / "raw-1.0", "raw-1.0")
    return folder


@pytest.fixture
def offline(daemon, index, monkeypatch):
    """The clients get a cache of their own, once the daemon has the usual one."""
    monkeypatch.setenv("TARTLET_CACHE_DIR", str(index / "cache"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))


@pytest.mark.parametrize(
    "block",
    [
        "",
        '# /// script\n# dependencies = ["absent"]\n# ///\n',
        "# /// script\n# not TOML\n# ///\n# /// script\n# [tool.uv]\n",
        '# [tool.tartlet]\n# files = ["data.txt"]\n',
    ],
)
def test_a_program_without_the_table_keeps_its_bytes(tmp_path, block):
    source = block + NOTHING
    write(tmp_path, {"main.py": source, "a/b.py": "x", "data.txt": ""})
    assert read_program(tmp_path / "main.py").body == source.encode()
    with zipfile.ZipFile(released := io.BytesIO(), "w") as zipped:
        zipped.writestr(zipfile.ZipInfo("main.py"), source)
        zipped.writestr(zipfile.ZipInfo("a/b.py"), "x")
    assert read_program(tmp_path).digest == hashlib.sha256(released.getvalue()).hexdigest()[:32]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ([], ""),
        (["a.txt", "./d/b.txt"], "a.txt d/b.txt"),
        (["*"], "a.txt [x].txt other.py d/b.txt d/e/c.json"),
        (["d/"], "d/b.txt d/e/c.json"),
        (["d/**"], "d/b.txt d/e/c.json"),
        (["**/*.txt"], "a.txt [x].txt d/b.txt"),
        (["[x].txt", "?/e"], "[x].txt d/e/c.json"),
        ([".env", "d/.*"], ".env d/.key.txt"),
    ],
)
def test_only_what_is_named_goes_up(tmp_path, patterns, expected):
    names = "a.txt [x].txt other.py d/b.txt d/e/c.json .env d/.key.txt .git/f.txt env/pyvenv.cfg"
    write(tmp_path, dict.fromkeys([*names.split(), "env/g.txt", "d/__pycache__/h.txt"], ""))
    (tmp_path / "d/circle").symlink_to(tmp_path / "d")
    write(tmp_path, {"my.py": table(files=patterns)})
    assert members(tmp_path / "my.py") == {"my.py", *expected.split()}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (table(files=["../secret"]), "outside the inferlet's folder"),
        (table(files=["/secret"]), "outside the inferlet's folder"),
        (table(files=["*"]), "link is a link to"),
        (table(files=["up/secret"]), "up is a link to"),
        (table(files=["dta.txt"]), "matches no file .* Did you mean data.txt"),
        (table(files=["a\\b"]), "Write / between folders"),
        (table(files=[""]), "is not a path"),
        (table(files=["huge.bin"]), "1,024 MiB, .* The largest is huge.bin"),
        (table(files="data.txt"), "my.py, line 1: files must be a list of strings"),
        (table(file=[]), "no key 'file'. Did you mean files"),
        (table(dependencies=["a b"]), "'a b' in `dependencies` is not a requirement"),
        (table(dependencies=["--pre"]), "is not a requirement"),
        (table(dependencies=["a @ file:///a"]), "is a file or a URL"),
        ("\n" + table().replace("]", "]\n# files = x"), "is not TOML: .*line 4"),
        (table().removesuffix("# ///\n"), "this block has no end"),
        (table() + "\n" + table(), "has 2 `# /// script` blocks"),
    ],
)
def test_a_wrong_table_is_refused_with_its_cause(tmp_path, monkeypatch, source, message):
    monkeypatch.setenv("TARTLET_CACHE_DIR", str(tmp_path / "cache"))
    write(tmp_path, {"secret": "", "in/data.txt": "", "in/my.py": source, "in/huge.bin": ""})
    os.truncate(tmp_path / "in/huge.bin", 1 << 30)
    (tmp_path / "in/link").symlink_to(tmp_path / "secret")
    (tmp_path / "in/up").symlink_to(tmp_path)
    assert re.search(message, failure(read_program, tmp_path / "in/my.py").message)


READER = """
import csv, glob, gzip, hashlib, inspect, io, json, os, pkgutil, shutil, zipfile
from importlib import resources, util
from pathlib import Path
import kit

def kind(function, *arguments):
    try:
        function(*arguments)
    except (OSError, ValueError) as error:
        return type(error).__name__

async def main():
    here = Path(__file__).parent
    with open("data/big.bin", "rb") as big:
        whole = hashlib.file_digest(big, "sha256").hexdigest()
        big.seek(-3, 2)
        end = big.tell(), list(big.read(9))
    with open("data/é t.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    with open(here / "kit/note.txt", "rb") as file:
        shutil.copyfileobj(file, copy := io.BytesIO())
    with gzip.open("data/z.gz", "rt") as packed, zipfile.ZipFile("data/z.zip") as archive:
        unpacked = packed.read(), archive.read("a").decode()
    return [
        whole, end, rows, copy.getvalue().decode(), unpacked,
        len(Path("data/big.bin").read_bytes()), os.path.getsize("data/big.bin"),
        (here.resolve() / "data/../kit/note.txt").read_text(), Path("data/empty").read_text(),
        sorted(os.listdir("data")), sorted(glob.glob("data/*.csv")),
        sorted(str(path.relative_to(here)) for path in here.rglob("*.txt")),
        sorted((top, sorted(files)) for top, _, files in os.walk("data")),
        [(p.exists(), p.is_file(), p.is_dir()) for p in map(Path, ["data", "data/empty", "no"])],
        [kind(open, name) for name in ("no", "data", here / "data/empty/x", "")],
        kind(os.listdir, "data/empty"), kind(open, "data/empty", "rq"), kind(file.read),
        os.path.samefile("data", here / "data"), os.path.samefile("data", "kit"),
        resources.files("kit").joinpath("note.txt").read_text(),
        resources.files("data").joinpath("sub").joinpath("n.txt").read_text(),
        pkgutil.get_data("kit", "note.txt").decode(),
        [each.name for each in pkgutil.iter_modules(kit.__path__)],
        util.find_spec("kit.part") is not None, util.find_spec("kit.no"),
        inspect.getsource(kit.double), kit.double(2),
    ]
"""


def test_files_read_as_they_do_in_plain_python(client, tmp_path):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("a", "zipped")
    files = {
        "main.py": table(files=["data", "kit/*.txt"]) + READER,
        "kit/__init__.py": "from .part import double\n",
        "kit/part.py": "def double(x):\n    return 2 * x\n",
        "kit/note.txt": "é\r\nno end",
        "data/é t.csv": '\ufeffa,b\r\n1,"x\r\ny"\r\n',
        "data/big.bin": os.urandom(2_500_000),
        "data/empty": "",
        "data/sub/n.txt": "deep",
        "data/z.gz": gzip.compress(b"squeezed"),
        "data/z.zip": packed.getvalue(),
    }
    folder = write(tmp_path / "mon inférlet", files)
    script = "import asyncio, json, main; print(json.dumps(asyncio.run(main.main())))"
    expected = json.loads(subprocess.check_output([sys.executable, "-Bc", script], cwd=folder))
    assert client.run(folder) == client.run(client.upload(folder, "reader")) == expected
    shown = client._ask("GET", "inferlets", "reader", "source")["files"]
    client._ask("DELETE", "inferlets", "reader")
    assert list(shown) == ["main.py", "kit/__init__.py", "kit/part.py"]
    before = open, os.stat, sys.path.copy()
    assert testing.run(folder, MODEL).result == expected
    assert (open, os.stat, sys.path) == before


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", " \n")]
)
def test_the_table_works_as_people_save_it(client, tmp_path, encoding, newline):
    main = table(files=["é.txt", "aid.py"]) + "import aid\n"
    main += "async def main(): return aid.WORD + open('é.txt').read()"
    sources = {"mon é.py": main, "aid.py": "WORD = 'à'\n"}
    write(
        tmp_path, {n: text.replace("\n", newline).encode(encoding) for n, text in sources.items()}
    )
    path = write(tmp_path, {"é.txt": "ü"}) / "mon é.py"
    assert client.run(path) == testing.run(path, MODEL).result == "àü"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("open('a.txt', 'a')", "cannot write 'a.txt': the sandbox's files can only be read"),
        ("Path('b').write_text('')", "cannot write 'b'"),
        ("os.remove('a.txt')", "cannot write 'a.txt'"),
        ("os.makedirs('x/y')", "cannot write 'x'"),
        ("tempfile.mkstemp()", "cannot write '/tmp/"),
        ("shutil.copy('a.txt', 'b')", "cannot write 'b'"),
        ("open(Path(__file__).with_name('b.txt'))", 'add files = ["b.txt"] under [tool.tartlet]'),
        ("open('../../outside')", "It has only files of the inferlet's own folder"),
        ("import io; io.FileIO('a.txt')", "Read it with open()"),
        ("import absent.part", 'add dependencies = ["absent"] under [tool.tartlet]'),
        ("import tkinter", "only a part of the standard library"),
        ("import bz2; bz2.compress(b'')", "the sandbox has no bz2.compress"),
    ],
)
def test_what_a_guest_cannot_do_says_the_way_out(client, tmp_path, line, message):
    source = table(files=["a.txt"]) + "import os, shutil, tempfile\nfrom pathlib import Path\n"
    write(tmp_path, {"my.py": f"{source}async def main(): {line}", "a.txt": "", "b.txt": ""})
    error = failure(client.run, tmp_path / "my.py")
    assert error.message.startswith("my.py, line 7: ") and message in error.message


def test_a_failure_in_a_bundle_shows_its_own_lines(client, tmp_path):
    main = table() + "import aid\nasync def main():\n    aid.divide(1)"
    write(tmp_path, {"main.py": main, "aid.py": "def divide(a):\n    return a / 0\n"})
    error = failure(client.run, tmp_path)
    assert error.message == "aid.py, line 2: ZeroDivisionError: division by zero"
    assert '"main.py", line 6, in main\n    aid.divide(1)' in error.traceback
    assert "return a / 0" in error.traceback
    write(tmp_path, {"aid.py": "\ndef divide(:"})
    assert failure(client.run, tmp_path).message.startswith("aid.py, line 2: SyntaxError")


def test_a_plain_program_is_told_how_to_add_a_file(client, tmp_path):
    source = "async def main(): open('a.txt')"
    write(tmp_path, {"my.py": source, "a.txt": ""})
    assert 'add files = ["a.txt"] under' in failure(client.run, tmp_path / "my.py").message
    ref = client._ask("POST", "inferlets", content=table(files=["a.txt"]) + source)["ref"]
    assert "was sent as plain source" in failure(client.run, ref).message


def test_the_added_standard_modules_work(guest):
    async def main():
        import ctypes
        import importlib.metadata
        import importlib.util
        import platform
        import sysconfig
        import tempfile
        import unittest

        unittest.TestCase().assertEqual(ctypes.sizeof(ctypes.c_long), 4)
        assert not list(importlib.metadata.distributions()) and sysconfig.get_paths()
        assert importlib.util.find_spec("json") and not importlib.util.find_spec("absent")
        with tempfile.SpooledTemporaryFile() as file:
            assert file.write(b"in memory") and platform.platform()
        return platform.python_version(), platform.system(), platform.machine()

    version, *machine = guest(main)
    assert version.startswith(f"{GUEST_PYTHON}.") and machine == ["wasi", "wasm32"]


@pytest.mark.parametrize("block", ["", table()])
def test_a_module_of_ones_own_comes_before_an_added_one(client, tmp_path, block):
    names = "platform", "email.utils", "filesystem"
    main = f"import {', '.join(names)}\nasync def main(): return {'.OWN, '.join(names)}.OWN"
    write(tmp_path, {f"{name.replace('.', '/')}.py": "OWN = 1" for name in names})
    write(tmp_path, {"main.py": block + main, "email/__init__.py": ""})
    assert client.run(tmp_path) == [1, 1, 1]


@pytest.mark.usefixtures("offline")
def test_six_packages_do_in_a_guest_what_they_do_here(client):
    ref, here = client._ref(JOBS), runpy.run_path(JOBS)["main"]
    for package in SIX:
        expected = json.loads(json.dumps(asyncio.run(here(package))))
        assert client.run(ref, package=package) == expected


BAKER = """
from importlib import metadata, resources
async def main(hot: bool = False):
    import tart, spoon
    if hot:
        import oven
    (entry,) = metadata.entry_points(group="ovens")
    recipe = resources.files(tart) / "recipe.txt"
    return metadata.version("tart"), entry.load(), recipe.read_text()
"""


@pytest.mark.usefixtures("offline")
def test_packages_are_chosen_for_the_guest_and_then_need_no_index(client, tmp_path, monkeypatch):
    write(tmp_path, {"main.py": table(dependencies=["tart[rich]", "oven"]) + BAKER})
    code = {name for name in members(tmp_path, "packages/") if ".dist-info/" not in name}
    expected = "tart/__init__.py tart/recipe.txt spoon.py crust.py filling.py cream.py"
    assert code == {*expected.split(), "oven/__init__.py"}
    digest = read_program(tmp_path).digest
    error = failure(client.run, tmp_path, hot=True)
    assert error.message.startswith("main.py, line 10: the module 'oven._core' is native code")

    with monkeypatch.context() as patch:
        patch.setenv("PIP_FIND_LINKS", str(tmp_path))
        done = cli("run", "--server", client.url, tmp_path)
        assert (json.loads(done.stdout), done.stderr) == (["1.0", "pure", "flour"], "")
        assert testing.run(tmp_path, MODEL).result == ["1.0", "pure", "flour"]
        assert read_program(tmp_path).digest == digest

    (recipe,) = cache.files.cache_dir().glob("packages/*/tart/recipe.txt")
    recipe.unlink()
    assert read_program(shutil.copytree(tmp_path, tmp_path / ".copy")).digest == digest


@pytest.mark.usefixtures("offline")
def test_native_runs_get_the_version_that_each_names(tmp_path):
    for version in ("1.0", "2.0"):
        source = "import tin\nasync def main(): return tin.VERSION"
        write(tmp_path, {"main.py": table(dependencies=[f"tin=={version}"]) + source})
        assert testing.run(tmp_path, MODEL).result == version


@pytest.mark.usefixtures("offline")
def test_a_package_without_a_wheel_is_not_built(index, tmp_path):
    write(tmp_path, {"main.py": table(dependencies=["raw"])})
    message = failure(read_program, tmp_path).message
    assert "No matching distribution found for raw" in message and "`pip wheel`" in message
    assert not (index / "built").exists()


def test_children_and_map_get_the_files(client, guest, tmp_path):
    async def main():
        return await (await spawn("greeter", name="child")).result()

    source = "async def main(name: str): return open('word.txt').read() + name"
    files = {"main.py": table(files=["word.txt"]) + source, "word.txt": "hi "}
    ref = client.upload(folder := write(tmp_path / "greeter", files))
    assert guest(main) == "hi child"
    client._ask("DELETE", "inferlets", ref)
    rows, out = write(tmp_path, {"rows.csv": "name\nrow\n"}) / "rows.csv", tmp_path / "out.jsonl"
    cli("map", "--server", client.url, folder, "--input", rows, "--output", out, check=True)
    assert '"hi row"' in out.read_text()
    assert "It needs no build" in cli("build", folder).stderr


def test_a_stored_bundle_still_runs_and_is_what_its_files_give(client, tmp_path):
    sample = TESTS / "data/bundle-1.zip"
    assert client.run(sample) == "flour and butter"
    zipfile.ZipFile(sample).extractall(tmp_path)
    paths = [path for path in tmp_path.glob("*/**/*") if path.is_file()]
    files = {path.relative_to(tmp_path).as_posix(): path for path in paths}
    assert archive.pack("main.py", files, ["fat._fast"]) == sample.read_bytes()


@pytest.mark.parametrize(
    ("manifest", "files", "message"),
    [
        ({"format": 2}, {}, "of a later Tartlet"),
        ({"native": [1]}, {}, "is not a bundle's manifest"),
        ({"entry": "other.py"}, {}, "lacks its entry"),
        ({}, {"inferlet/../x": ""}, "is not within inferlet/ or packages/"),
        ({}, {"inferlet/main.py/x": ""}, "both as a file and as a folder"),
        ({}, {"inferlet/" + "x/" * 99 + "x": ""}, "64 folders"),
        ({}, {f"inferlet/{n}/{'x/' * 60}x": "" for n in range(900)}, "50,000 files and folders"),
        ({}, {"packages/big/x": 65 << 20}, "(--upload-size). The largest is packages/big"),
    ],
)
def test_a_faulty_bundle_is_refused(client, manifest, files, message):
    manifest = {"format": 1, "entry": "main.py", "native": []} | manifest
    files = {"tartlet-bundle.json": json.dumps(manifest), "inferlet/main.py": NOTHING} | files
    with zipfile.ZipFile(body := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, data in files.items():
            zipped.writestr(name, bytes(data) if isinstance(data, int) else data)
    assert message in failure(client._ask, "POST", "inferlets", content=body.getvalue()).message


def test_bytecode_is_made_once_for_each_tenant_and_outlives_the_daemon(daemon, llama, tmp_path):
    source = "import sys\nasync def main():\n"
    source += " seen = []\n sys.addaudithook(lambda event, _: seen.append(event))\n"
    source += " import aid\n return aid.WORD, 'compile' in seen\n"
    folder = write(tmp_path / "job", {"main.py": table() + source, "aid.py": "WORD = 'one'"})
    built, home = cache.interpreter_path(), write(tmp_path / "cache", {"empty": ""})
    for path in built.parent.glob(f"{built.name}*"):
        (home / path.name).symlink_to(path)
    keys = {name: KeyFile(tmp_path).create(name)[1] for name in ("ada", "bob")}
    words = "--model", llama, "--kernels", "torch", "--data-dir", tmp_path, "--workers", 1

    def compiled(tenant):
        paths = home.glob(f"bundles-*/{tenant}/*.code")
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TARTLET_CACHE_DIR", str(home))
        with serve(*words) as (url, _), Client(url, keys["ada"]) as ada:
            ada.upload(folder)
            with ThreadPoolExecutor(4) as pool:
                assert list(pool.map(ada.run, ["job"] * 4)) == [["one", False]] * 4
        assert len(first := compiled("ada")) == 2 and not compiled("bob")

        with serve(*words) as (url, _), Client(url, keys["ada"]) as ada:
            assert ada.run("job") == ["one", False] and compiled("ada") == first
            with Client(url, keys["bob"]) as bob:
                assert bob.run(folder) == ["one", False] and len(compiled("bob")) == 2
            write(folder, {"aid.py": "WORD = 'two'"})
            assert ada.run(folder) == ["two", False]
            assert len(compiled("ada").items() - first.items()) == 1
            for path in home.glob("bundles-*/ada/*"):
                path.write_bytes(path.read_bytes()[:-5])
            assert ada.run("job") == ["one", False]
            shutil.rmtree(next(home.glob("bundles-*")))
            assert ada.run("job") == ["one", False] and len(compiled("ada")) == 2


def test_the_bytecode_of_a_tenant_stays_within_its_space(tmp_path, monkeypatch):
    class Compiler:
        async def compile(self, path, source):
            return source

        def close(self): ...

    async def fill():
        kept = bytecode.Bytecode(tmp_path, Compiler)
        for number in range(100):
            await kept.make(f"module{number}", "", lambda: "x" * 50_000)
            assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 1 << 20
        return kept.find("module0"), len(kept.find("module99"))

    monkeypatch.setattr(bytecode, "SPACE", 1 << 20)
    monkeypatch.setattr(bytecode, "TRIM_AFTER", 1 << 17)
    assert asyncio.run(fill()) == ("", 50_000)


@pytest.mark.usefixtures("offline")
def test_the_example_of_the_docs_runs(client, tmp_path):
    blocks = re.findall(r'title="(.*?)"\n(.*?)```', (ROOT / "docs/packages.md").read_text(), re.S)
    folder = write(tmp_path, dict(blocks))
    assert client.run(folder / "ask.py", topic="tides")["prompt"] == "Explain tides in one line."


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_member_that_understates_its_size_is_not_unpacked_whole(method):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as zipped:
        zipped.writestr("honest", text := os.urandom(5000) + bytes(5000))
        with zipped.open("large", "w") as member:
            for _ in range(10 if method == zipfile.ZIP_BZIP2 else 2):
                member.write(bytes(20 << 20))
    zipped = zipfile.ZipFile(packed)
    assert archive.read_member(zipped, zipped.getinfo("honest")) == text
    zipped.getinfo("large").file_size = 10
    tracemalloc.start()
    try:
        with pytest.raises(zipfile.BadZipFile):
            archive.read_member(zipped, zipped.getinfo("large"))
        assert (
            tracemalloc.get_traced_memory()[1] < (150 if method == zipfile.ZIP_BZIP2 else 15) << 20
        )
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_that_understates_a_size_is_refused_even_with_a_fitting_checksum(method):
    def zipped(stated):
        with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as file:
            file.writestr("main.py", "#" * 1000)
            file.writestr("empty.py", "")
            file.getinfo("main.py").file_size = stated
            file.getinfo("main.py").CRC = zlib.crc32(b"#" * stated)
        return Program("main.py", packed.getvalue())

    assert zipped(1000).sources(1 << 20) == {"main.py": "#" * 1000, "empty.py": ""}
    with pytest.raises(TartletError, match="can't be read"):
        zipped(1).sources(1 << 20)


def test_the_cache_keeps_what_was_used_last_and_counts_small_files_too(tmp_path):
    for number in range(5):
        (path := tmp_path / f"{number}.files").touch()
        os.utime(path, (number, number))
    cache.note_use(str(tmp_path / "0.files"))
    cache.remove_oldest(tmp_path / "*.files", 2 << 20)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["0", "3", "4"]


@pytest.mark.parametrize("output", ["out.jsonl", "new/folder/out.jsonl"])
def test_map_refuses_to_bundle_its_own_results(output, tmp_path):
    write(tmp_path, {"a.py": table(files=["**/*.jsonl"]) + NOTHING, "rows.jsonl": "{}\n"})
    done = cli("map", "a.py", "--input", "rows.jsonl", "--output", output, cwd=tmp_path)
    assert "could not be resumed" in done.stderr
    assert sorted(os.listdir(tmp_path)) == ["a.py", "rows.jsonl"]


def test_native_rows_do_not_meet_in_a_module_that_they_import_late(llama, tmp_path):
    main = "import asyncio\nasync def main(n):\n await asyncio.sleep(0.05)\n import aid\n"
    files = {"p/main.py": main + " aid.seen.append(n)\n return aid.seen", "p/aid.py": "seen = []"}
    write(tmp_path, files | {"rows.jsonl": '{"n": 1}\n{"n": 2}\n'})
    words = (
        "map",
        "--native",
        "--model",
        llama,
        "p",
        "--input",
        "rows.jsonl",
        "--output",
        "out.jsonl",
    )
    assert cli(*words, cwd=tmp_path).returncode == 0
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [line["result"] for line in lines if "result" in line] == [[1], [2]]
