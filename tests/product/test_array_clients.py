"""What the clients and the commands make of NumPy arrays, tensors and .npy files."""

import asyncio
import base64
import io
import json
import socket
import struct
import subprocess
import sys

import httpx
import numpy as np
import pytest
import torch

import tartlet
import tartlet.testing
from stack import cli
from tartlet import TartletError
from tartlet.channel import LONG_TEXT, Channel
from tartlet.client import arrays
from tartlet.client.output import EventPrinter
from tartlet.files import ascii_line
from tartlet_sdk import Array, emit, receive

ECHO = """from tartlet_sdk import *
async def main(x: Array, more: list[Array] = []):
    emit({"more": more})
    return x
"""
GRID = np.arange(6).reshape(2, 3)


def saved(*values, save=np.save):
    file = io.BytesIO()
    for value in values:
        save(file, value)
    return file.getvalue()


@pytest.fixture
def echo(tmp_path):
    (path := tmp_path / "echo.py").write_text(ECHO)
    return path


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *((GRID.astype(kind), "int64") for kind in ("i1", "u1", ">i4", "u4", ">i8", "u8")),
        *((GRID.astype(kind) / 4, "float32") for kind in ("f2", ">f4", "f8", "longdouble")),
        (GRID.astype(">f4"), "float32"),
        (GRID.T, "int64"),
        (GRID[::-1, ::2] > 2, "bool"),
        (np.array([np.nan, -np.inf, 2.0**-149]), "float32"),
        (np.array([1, 0.1]), "float32"),
        (np.array(2**63 - 1, "u8"), "int64"),
        (np.zeros((0, 2), "u8"), "int64"),
        (np.ma.array([1, 2]), "int64"),
        (torch.tensor([0.1, 3e38], dtype=torch.bfloat16), "float32"),
        (torch.tensor([0.5, 2]).to(torch.float8_e4m3fn), "float32"),
        (torch.nn.Parameter(torch.eye(2, 3)).T, "float32"),
        (torch.tensor([1 + 2j]).conj().imag, "float32"),
        (torch.tensor(7, dtype=torch.int16), "int64"),
    ],
)
def test_numbers_are_sent_as_struct_packs_them(value, dtype):
    numbers = value.reshape(-1).tolist()
    code = {"bool": "?", "int64": "q", "float32": "f"}[dtype]
    data = base64.b64encode(struct.pack(f"<{len(numbers)}{code}", *numbers)).decode()
    fields = {"dtype": dtype, "shape": list(value.shape), "data": data}
    assert json.loads(arrays.dumps([value])) == [{"$tartlet.array": fields}]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.tensor(1e39, dtype=torch.float64), "float64 holds 1e"),
        (np.array([2**63], "u8"), "uint64 holds 9,223,372,036,854,775,808"),
        (np.array([1j]), "complex128"),
        (torch.tensor([1j]), "complex64"),
        (np.array(["a"]), "str32"),
        (np.array([None]), "object"),
        (np.array([1], "timedelta64[s]"), "timedelta64"),
        (np.zeros(1, "f4,f4"), "void64"),
        (np.ma.array([1, 2], mask=[0, 1]), "its mask"),
        (torch.eye(2).to_sparse(), "Sparse"),
        (torch.eye(2, device="meta"), "meta"),
        (np.complex64(1), "complex64"),
        ({1}, "set"),
    ],
)
def test_other_numbers_are_refused_by_name(daemon, value, message):
    with pytest.raises(TartletError, match=message) as caught:
        daemon.run("chat", prompt=[value])
    assert caught.value.kind == "invalid-argument"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (saved(np.array([{}])), "pickled objects, which are never loaded"),
        (saved(GRID, save=np.savez), "not a .npy file"),
        (b"1, 2, 3", "not a .npy file"),
        (saved(GRID)[:-1], "cut short"),
        (saved(GRID)[:20], "cut short"),
        (saved(GRID, GRID), "more after its first array"),
        (saved(GRID * 1e300), "w.npy: an array of float64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(data, message):
    with pytest.raises(TartletError, match=message):
        arrays.read_npy(data, "w.npy")


def test_the_asynchronous_client_and_plain_http_agree(client, echo):
    async def work():
        async with tartlet.AsyncClient(client.url) as other:
            run = await other.launch(echo, x=GRID, more=[[np.int8(1), np.float32(0.5)]])
            (emitted,) = [value async for value in run]
            attached = await other.attach(run.id, run.cursor)
            return emitted["more"][0], await attached.result(), await other.run(echo, x=GRID), run

    more, attached, result, run = asyncio.run(work())
    assert more.tolist() == [1, 0.5] and attached.tolist() == result.tolist() == GRID.tolist()
    data = base64.b64encode(struct.pack("<6q", *range(6))).decode()
    assert httpx.get(f"{client.url}/v1/runs/{run.id}", trust_env=False).json()["result"] == {
        "$tartlet.array": {"dtype": "int64", "shape": [2, 3], "data": data}
    }


def test_the_client_imports_numpy_only_for_an_array_and_never_torch(client, echo):
    (plain := echo.with_name("plain.py")).write_text("async def main(): return [1]")
    script = (
        f"import sys, tartlet; client = tartlet.Client({client.url!r})\n"
        f"client.run({str(plain)!r}); assert 'numpy' not in sys.modules\n"
        f"assert client.run({str(echo)!r}, x=[1]).shape and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_command_reads_files_and_prints_lists(client, echo, llama, tmp_path):
    np.save(tmp_path / "my é.npy", np.asfortranarray([[0.1, np.nan], [2, 3]], ">f4"))
    np.save(tmp_path / "b.npy", GRID)
    flags = echo, "--x", "@my é.npy", "--more", "@b.npy", "[true]"
    for where in (["--server", client.url], ["--native", "--model", llama, "--dtype", "float32"]):
        done = cli("run", *where, *flags, cwd=tmp_path)
        assert (
            done.stdout == '{"more": [[[0, 1, 2], [3, 4, 5]], [true]]}\n[[0.1, NaN], [2.0, 3.0]]\n'
        )
    words = "run", "--server", client.url
    done = cli(*words, "--json", "--args", '{"x": "@b.npy"}', echo, cwd=tmp_path)
    assert tartlet.loads(done.stdout.splitlines()[-1])["value"].tolist() == GRID.tolist()
    done = cli(*words, echo, "--x", "b.npy", cwd=tmp_path)
    assert done.returncode == 2 and "'b.npy' is not @FILE.npy" in done.stderr


def test_a_person_sees_only_the_shape_of_a_large_array(capsys):
    event = {"type": "result", "value": np.arange(200)}
    EventPrinter(as_json=False, brief=True).show(event)
    EventPrinter(as_json=False).show(event)
    shown = map(json.loads, capsys.readouterr().out.splitlines())
    assert list(shown) == ["<int64 array of shape (200,)>", list(range(200))]


def test_a_unit_test_gives_and_gets_arrays_and_numpy_elsewhere_stays_a_list():
    async def main(x: Array, old):
        emit(await receive())
        return x, old, np.array([0.1])

    model = tartlet.testing.ScriptedModel.answering("")
    args = {"x": np.array([np.inf]), "old": np.array([0.1])}
    outcome = tartlet.testing.run(main, model, args, inputs=[Array(GRID, dtype="int64")])
    x, *lists = outcome.result
    assert (x.dtype, x.tolist(), lists) == ("float32", [np.inf], [[0.1], [0.1]])
    assert outcome.emitted[0].tolist() == GRID.tolist()


@pytest.mark.parametrize("odd", ["\n1", "\r1", '"\u2028"', "1"])
def test_a_guests_long_json_becomes_one_line(odd):
    text = f'["{"a" * 100_000}",{odd}]'
    (line,) = ascii_line(text, "it").splitlines()
    assert line.isascii() and json.loads(line) == json.loads(text)


def test_long_texts_keep_their_place_among_a_workers_messages():
    long = "é\n\ud83e" * LONG_TEXT
    messages = [["a", long], ["b", 1], ["c", long, 0], ["d", long], [long], ["e", None]]

    async def work():
        sender, reader = [await Channel.over(end) for end in socket.socketpair()]
        for message in messages:
            sender.send(*message)
        await asyncio.sleep(0)
        sender._writer.close()
        return [message async for message in reader]

    assert asyncio.run(work()) == messages
