"""`tartlet new` and `tartlet build`, guests in C, and what is refused at upload."""

import json
import os
import re
import shutil
import sys

import pytest
import wasmtime

import reference
from builds import build, new, try_build
from stack import ROOT, TESTS, cli
from tartlet import TartletError
from tartlet.languages import tools

PROMPT = 'the "quick", {dog}: \\ é🦀\n'


@pytest.fixture(scope="module")
def c_project(tmp_path_factory):
    folder = new("c", tmp_path_factory.mktemp("c") / "mon projet é")
    build(cwd=folder)
    return folder


@pytest.fixture(scope="module")
def greedy(tmp_path_factory):
    target = tmp_path_factory.mktemp("greedy") / "greedy.wasm"
    build(TESTS / "guests/greedy.c", "--output", target)
    return target


def test_each_template_answers_as_the_python_source_does(client, c_project, llama, tmp_path):
    """JavaScript's is in test_javascript.py."""
    build(source := new("python", tmp_path / "answer.py"))
    tokens = reference.chat_tokens(llama, [{"role": "user", "content": PROMPT}])
    expected = reference.tokenizer(llama).decode(reference.greedy(llama, tokens, 12))
    for inferlet in (source, source.with_suffix(".wasm"), c_project):
        run = client.launch(inferlet, prompt=PROMPT, max_tokens=12)
        assert "".join(run) == run.result() == expected
        with pytest.raises(TartletError, match="prompt") as error:
            client.run(inferlet, max_tokens=12)
        assert error.value.kind == "bad-arguments"


def test_the_c_header_has_every_function_of_the_wit(c_project):
    wit = "".join(path.read_text() for path in (ROOT / "wit").glob("*.wit"))
    declared = re.findall(r"^ *%?([\w-]+): (?:static )?func", wit, re.M)
    header = (c_project / ".tartlet/inferlet.h").read_text()
    bound = re.findall(r'import_name\("(?:\[(?:method|static)\][\w-]+\.)?([\w-]+)"', header)
    assert len(declared) > 80 and sorted(bound) == sorted(declared)


def test_a_c_guest_decodes_as_transformers_does(client, greedy, llama):
    expected = reference.greedy(llama, reference.tokenizer(llama).encode("the quick dog"), 8)
    done = cli("run", "--server", client.url, greedy)
    assert json.loads(done.stdout) == expected * 2
    assert done.stderr == f"{len(reference.tokenizer(llama))} tokens, no line end"
    assert "Greedy decoding in C." in cli("run", "--server", client.url, greedy, "--help").stdout


def test_a_c_guest_builds_a_hook(client, greedy, llama):
    last = reference.tokenizer(llama).encode("the quick dog")[-1]
    assert client.run(greedy, fault=4)[8:] == list(range(last + 1, last + 9))


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (1, "invalid-argument", "4,294,967,295"),
        (2, "invalid-argument", "nan"),
        (3, "failed", "handle"),
    ],
)
def test_the_host_refuses_bad_calls_without_the_sdk(client, greedy, fault, kind, words):
    with pytest.raises(TartletError, match=words) as error:
        client.run(greedy, fault=fault)
    assert error.value.kind == kind


def test_a_failed_build_names_the_line_and_its_old_component_is_not_run(c_project, tmp_path):
    folder = shutil.copytree(c_project, tmp_path / "copy")
    before = (folder / "main.wasm").read_bytes()
    (folder / "other.c").write_text("\nint broken(void) { return missing; }\n")
    done = try_build(folder)
    assert done.returncode == 1 and "other.c:2" in done.stderr
    assert (folder / "main.wasm").read_bytes() == before
    assert "other.c has changed since the build" in cli("run", folder).stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("new --language js mine", "it exists"),
        ("new --language c other.js", "--language is c"),
        ("build", "has none of main.py"),
        ("build missing.c", "there is no missing.c"),
        ("build mine/package.json", "not a source file"),
        ("build mine -o mine/main.js", "must end in .wasm"),
        ("run mine", "Run `tartlet build mine`"),
        ("run mine/main.js", "`tartlet build mine/main.js`"),
    ],
)
def test_wrong_usage_names_the_way_out(words, message, tmp_path):
    shutil.copytree(tools.TEMPLATES / "js", tmp_path / "mine")
    done = cli(*words.split(), cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr


def test_a_missing_tool_says_how_to_install_it(tmp_path, monkeypatch):
    folder, programs = new("js", tmp_path / "mine"), tmp_path / "bin"
    programs.mkdir()
    assert "Install Node" in cli("build", folder, env={"PATH": str(programs)}).stderr
    os.symlink(sys.executable, programs / "node")
    done = cli("build", folder, env={"PATH": str(programs)})
    assert done.returncode == 2 and f"`npm install` in {folder}" in done.stderr
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(TartletError, match="pip install ziglang"):
        tools.find_zig()


def test_the_templates_ask_for_the_tools_that_are_tested():
    tested = json.loads((TESTS / "package.json").read_text())["devDependencies"]
    for language in ("js", "c"):
        package = json.loads((tools.TEMPLATES / language / "package.json").read_text())
        assert package["devDependencies"].items() <= tested.items()


def importing(name, members):
    return f'(component (import "{name}" (instance {members})))'


RUNTIME, EMIT = "tartlet:inferlet/runtime", '(export "emit" (func (param "json" u64)))'
OTHER_WORLD = """(component
    (core module $m (func (export "f"))) (core instance $i (instantiate $m))
    (func (export "run") (canon lift (core func $i "f"))))"""


@pytest.mark.parametrize(
    ("wat", "words"),
    [
        ("(module)", "not a valid WebAssembly component"),
        ("(component)", "doesn't export run"),
        (OTHER_WORLD, "doesn't export run as an inferlet does"),
        ('(component (import "launch" (func)))', "imports launch,"),
        (importing("a:b/c", '(export "f" (func))'), "imports a:b/c"),
        (importing("wasi:http/types@0.2.9", '(export "f" (func))'), "imports wasi:http/types"),
        (importing(f"{RUNTIME}@1.0.0", EMIT), f"emit from {RUNTIME}"),
        (importing(f"{RUNTIME}@2.0.0", EMIT), f"{RUNTIME} at version 2.0.0"),
        (importing(f"{RUNTIME}@1.0.0", '(export "job" (type (sub resource)))'), "job from"),
    ],
)
def test_a_component_that_is_no_inferlet_is_refused_by_name(client, tmp_path, wat, words):
    (tmp_path / "bad.wasm").write_bytes(wasmtime.wat2wasm(wat))
    with pytest.raises(TartletError, match=words):
        client.upload(tmp_path / "bad.wasm")
