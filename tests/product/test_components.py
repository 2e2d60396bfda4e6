"""Guests that are not Python."""

import subprocess
import sys

import pytest
import wasmtime

import reference
from stack import ROOT, TESTS, cli
from tartlet import TartletError


@pytest.fixture(scope="module")
def greedy(tmp_path_factory):
    if not (jco := TESTS / "node_modules/.bin/jco").exists():
        pytest.skip("needs Node, for jco to wrap the C guest as a component")
    folder = tmp_path_factory.mktemp("c")
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", "wasm32-freestanding", "-O2"]
    flags = ["-nostdlib", "-Wl,--no-entry", "-o", folder / "core.wasm"]
    subprocess.run([*zig, *flags, TESTS / "guests/greedy.c"], check=True)
    embed = ["embed", "--wit", ROOT / "wit", folder / "core.wasm", "-o", folder / "typed.wasm"]
    subprocess.run([jco, *embed], check=True)
    subprocess.run([jco, "new", folder / "typed.wasm", "-o", folder / "greedy.wasm"], check=True)
    return folder / "greedy.wasm"


def test_a_c_guest_decodes_as_transformers_does(client, greedy, llama):
    expected = reference.greedy(llama, reference.tokenizer(llama).encode("the quick dog"), 8)
    assert client.run(greedy) == expected * 2
    assert "Greedy decoding in C." in cli("run", "--server", client.url, greedy, "--help").stdout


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


@pytest.mark.parametrize(
    ("wat", "words"),
    [
        ("(module)", "not a valid WebAssembly component"),
        ("(component)", "doesn't export run"),
        ('(component (import "a:b/c" (instance (export "f" (func)))))', "imports a:b/c"),
        (
            '(component (import "tartlet:inferlet/runtime@1.0.0"'
            ' (instance (export "emit" (func (param "json" u64))))))',
            "emit from tartlet:inferlet/runtime",
        ),
    ],
)
def test_a_component_that_is_no_inferlet_is_refused_by_name(client, tmp_path, wat, words):
    (tmp_path / "bad.wasm").write_bytes(wasmtime.wat2wasm(wat))
    with pytest.raises(TartletError, match=words):
        client.upload(tmp_path / "bad.wasm")
