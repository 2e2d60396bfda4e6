"""`tartlet map`, as a user types it."""

import json
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

import reference
import tartlet
from stack import ROOT, TARTLET, TESTS, all_ended, cli, wait_until
from tartlet.mapping.sweep import read_sweep

SAMPLE = TESTS / "data/map-1"
# A row that is to be held waits for a share, which the test makes when it is ready.
GATED = """import asyncio
from tartlet_sdk import *
async def main(n: int, gate: str = ""):
    while gate:
        try:
            await Context.take(gate)
            break
        except NotFound:
            await asyncio.sleep(0.05)
    return n * n
"""
OPEN = """from tartlet_sdk import *
async def main(open: bool):
    await Context().append("the").share("g") if open else Context.unshare("g")
"""


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def by_row(path):
    return sorted(read(path), key=lambda line: line["row"])


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def mapping(client, tmp_path):
    def run(inferlet, *words, source="rows.jsonl", **options):
        paths = "--input", source, "--output", "out.jsonl"
        return cli("map", inferlet, *paths, "--server", client.url, *words, cwd=tmp_path, **options)

    return run


@contextmanager
def half_done(folder, *words):
    """A map whose rows 1 to 6 are written, while 7 to 12 are held."""
    (folder / "gated.py").write_text(GATED)
    write_rows(folder / "rows.jsonl", [{"n": n, "gate": "g" * (n > 6)} for n in range(1, 13)])
    output = folder / "out.jsonl"
    command = [TARTLET, "map", "gated.py", "--input", "rows.jsonl", "--output", output]
    command += ["--concurrency", "3", *words]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: output.exists() and output.read_text().count("\n") == 6, 120)
            yield process
        finally:
            process.kill()


def test_each_row_gets_what_transformers_gives_with_no_daemon(llama, daemon, tmp_path):
    (tmp_path / "rows.csv").write_bytes(
        b'\xef\xbb\xbfPrompt;Max Tokens;Gold\r\nthe dog;3;a\r\n\r\n"what; is";;b\r\nx;many;c\r\n'
    )
    words = "--input rows.csv --output new/out.jsonl --concurrency 2 --max-tokens 5 --ignore-eos"
    options = "--model", llama, "--dtype", "float32"
    done = cli("map", *options, "completion", *words.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "3/3" in done.stderr and "3 of 3 rows, 1 failed" in done.stderr
    assert "'Gold' is not an argument" in done.stderr
    *good, bad = by_row(tmp_path / "new/out.jsonl")
    tokenizer = reference.tokenizer(llama)
    digest = daemon._ask("GET", "inferlets", "completion")["digest"]
    for line, prompt, count, gold in zip(good, ["the dog", "what; is"], [3, 5], "ab", strict=True):
        tokens = reference.greedy(llama, tokenizer.encode(prompt), count)
        assert line["result"] == tokenizer.decode(tokens)
        assert line["usage"]["generated_tokens"] == count
        assert (line["digest"], line["input"]["Gold"]) == (digest, gold)
    message = "rows.csv, line 5: Max Tokens is 'many', not a whole number."
    assert (bad["row"], bad["error"]) == (3, {"kind": "bad-arguments", "message": message})


def test_a_bad_row_stops_no_other(mapping, tmp_path):
    (tmp_path / "odd.py").write_text(
        "import asyncio\nfrom tartlet_sdk import *\n"
        "async def main(input: str):\n"
        "    if input == 'raise': raise TartletError('kind internal, from the guest')\n"
        "    if input == 'sleep': await asyncio.sleep(60)\n"
        "    if input == 'emit': return emit(1)\n"
        "    if input == 'receive': return [await receive()]\n"
        "    print('said'); return input\n"
    )
    texts = ["raise", "sleep", "emit", "receive", 5, "a\u2028\ud83e"]
    write_rows(source := tmp_path / "rows.jsonl", [{"input": text} for text in texts])
    source.write_text(source.read_text() + '{"input": \n[]\n{}')
    done = mapping("odd.py", "--timeout", 3)
    lines = by_row(tmp_path / "out.jsonl")
    assert done.returncode == 1 and "row 6: said" in done.stderr
    bad = "bad-arguments"
    assert [line["error"]["kind"] if "error" in line else line["result"] for line in lines] == [
        *("internal", "timeout", None, [None], bad, texts[-1], bad, bad, bad)
    ]
    assert lines[2]["output"] == [1] and "rows.jsonl, line 7" in lines[6]["error"]["message"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_it_resumes_with_no_row_lost_or_doubled(mapping, client, tmp_path, number):
    output = tmp_path / "out.jsonl"

    def running():
        return client._ask("GET", "runs")["runs"]

    with half_done(tmp_path, "--server", client.url) as process:
        wait_until(lambda: len(running()) == 3)
        second = mapping("gated.py")
        assert second.returncode == 1 and "another `tartlet map` is writing" in second.stderr
        assert len(running()) == 3
        process.send_signal(number)
        said = process.stderr.read()
        if number == signal.SIGINT:
            assert process.wait() == 130 and "6 of 12 rows" in said and "Traceback" not in said
    wait_until(lambda: not running())
    before = output.read_bytes()
    output.write_bytes(before + '{"row": 7, "result": "é'.encode()[:-1])
    (tmp_path / "open.py").write_text(OPEN)
    client.run(tmp_path / "open.py", open=True)
    done = mapping("gated.py")
    client.run(tmp_path / "open.py", open=False)
    assert done.returncode == 0 and output.read_bytes().startswith(before)
    assert [(line["row"], line["result"]) for line in by_row(output)] == [
        (n, n * n) for n in range(1, 13)
    ]


@pytest.mark.parametrize("victim", ["tartlet_backend", "tartlet.sandbox.worker", "tartlet.daemon"])
def test_a_lost_daemon_is_not_the_failure_of_its_rows(llama, daemon, tmp_path, victim):
    with half_done(tmp_path, "--model", llama, "--workers", "1") as process:
        children = psutil.Process(process.pid).children(recursive=True)
        (chosen := next(child for child in children if victim in child.cmdline())).suspend()
        time.sleep(1)  # A backend's death fails only a `take` that is under way.
        chosen.kill()
        assert process.wait(60) == 1
        said = process.stderr.read()
    assert "The same command goes on" in said and "Traceback" not in said
    assert [line["result"] for line in by_row(tmp_path / "out.jsonl")] == [1, 4, 9, 16, 25, 36]
    wait_until(lambda: all_ended(children))


@pytest.fixture
def sample(llama, tmp_path):
    """Format 1, in which row 1 is done, row 2 failed and row 3 is missing."""
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    output = tmp_path / "out.jsonl"
    output.write_text(output.read_text().replace("MODEL", str(llama)))
    return output


def test_the_sample_resumes_and_failed_rows_run_again_only_when_asked(mapping, sample, tmp_path):
    before = read(sample)
    assert mapping("square.py").returncode == 1
    assert read(sample)[:2] == before and [line.get("result") for line in read(sample)[2:]] == [9]
    assert read(sample)[0].keys() == read(sample)[2].keys()
    with (tmp_path / "rows.jsonl").open("a") as file:
        file.write('{"n": 4}')
    assert mapping("square.py", "--retry").returncode == 0
    assert [line["result"] for line in by_row(sample)] == [1, 4, 9, 16]


def test_a_failed_row_that_was_mended_runs_again(mapping, sample, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"n": 1}, {"n": 5}])
    sample.write_text(sample.read_text().rstrip("\n"))
    assert mapping("square.py").returncode == 0
    assert [line["result"] for line in read(sample)] == [1, 25]


@pytest.mark.parametrize(
    ("file", "old", "new", "words", "message"),
    [
        ("rows.jsonl", '{"n": 1}\n', "", [], "row 1 has changed"),
        ("square.py", "n * n", "n**2", [], "came from the inferlet"),
        ("out.jsonl", '"model": "', '"model": "other', [], "came from the model other"),
        ("out.jsonl", '"format": 1', '"format": 3', [], "a newer Tartlet"),
        ("out.jsonl", '"row": 2', '"row": 1', [], "row 1 has a second result"),
        ("out.jsonl", '"row": 1,', "", [], "line 1: this is not a result"),
        ("out.jsonl", "", "", ["--n", 1], 'they are now {"n": 1}'),
        ("out.jsonl", "", "", ["--output", "./rows.jsonl"], "both --input and --output"),
        ("out.jsonl", "", "", ["--output", "square.py"], "this is not a result"),
        ("out.jsonl", "", "", ["--sweep", "n=1,2"], "n is swept, and also a field of rows.jsonl"),
        ("out.jsonl", "", "", ["--args", '{"m": 1}'], "--args has 'm'"),
        ("square.py", "n: int", "n, timeout=0", ["--timeout", 9], "both Tartlet and the inferlet"),
    ],
)
def test_results_are_never_mixed_or_lost(mapping, sample, tmp_path, file, old, new, words, message):
    (path := tmp_path / file).write_text(path.read_text().replace(old, new))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = mapping("square.py", *words)
    assert done.returncode == 2 and message in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_flag_that_is_newer_than_the_first_release_stays_the_inferlets(mapping, tmp_path):
    (tmp_path / "own.py").write_text("async def main(n: int, kernels: int = 0): return n * kernels")
    write_rows(tmp_path / "rows.jsonl", [{"n": 3}])
    done = mapping("own.py", "--kernels", 7, "--context-length=64")
    assert done.returncode == 2 and "--context-length sets up a daemon" in done.stderr
    assert mapping("own.py", "--kernels", 7).returncode == 0
    assert read(tmp_path / "out.jsonl")[0]["result"] == 21


def test_an_inferlets_own_sweep_and_native_stay_its_own(mapping, tmp_path):
    source = "async def main(n: int, sweep: str, native: bool = False): return [n, sweep, native]"
    (tmp_path / "own.py").write_text(source)
    write_rows(tmp_path / "rows.jsonl", [{"n": 3}])
    assert mapping("own.py", "--sweep", "n=1,2", "--native").returncode == 0
    assert [line["result"] for line in read(tmp_path / "out.jsonl")] == [[3, "n=1,2", True]]


PARAMETERS = {
    "properties": {
        "top_p": {"type": "number"},
        "system": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "stop": {"type": "array", "items": {"type": "string"}},
        "think": {"type": "boolean"},
    }
}


@pytest.mark.parametrize(
    ("text", "name", "values"),
    [
        ("top-p=0, 0.5,1e0", "top_p", [0, 0.5, 1]),
        ('system=a=b,"c, d","",null,"null",[e', "system", ["a=b", "c, d", "", None, "null", "[e"]),
        ('stop=["a","b"],[],c', "stop", [["a", "b"], [], ["c"]]),
        ("think=True,false", "think", [True, False]),
    ],
)
def test_swept_values_are_read_as_their_arguments_type(text, name, values):
    assert read_sweep([text], PARAMETERS) == [{name: value} for value in values]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["top_p"], "must be NAME=A,B,C"),
        (["top_q=1"], "Did you mean top_p"),
        (["top_p=1,x"], "'x', not a number"),
        (["top_p=1,1.0"], "'1.0' twice"),
        (["system=a,"], "Drop the comma"),
        (["top_p=1", "top-p=2"], "names top_p twice"),
    ],
)
def test_a_wrong_sweep_is_refused(given, message):
    with pytest.raises(tartlet.TartletError, match=message):
        read_sweep(given, PARAMETERS)


@pytest.fixture
def swept(llama, tmp_path):
    """Format 2, in which row 1 is done at a factor of 2, and row 2 at a factor of 3."""
    shutil.copytree(TESTS / "data/map-2", tmp_path, dirs_exist_ok=True)
    output = tmp_path / "out.jsonl"
    output.write_text(output.read_text().replace("MODEL", str(llama)))
    return output


def products(path):
    lines = list(map(tartlet.loads, path.read_text().splitlines()))
    found = {(line["row"], line["sweep"]["factor"]): line["result"].tolist() for line in lines}
    assert len(found) == len(lines)
    return found


def test_a_sweep_resumes_in_parts_and_natively(mapping, swept, llama, tmp_path):
    before = swept.read_bytes()
    done = mapping("scale.py", "--sweep", "factor=2.0,4")
    assert done.returncode == 0 and "4 of 4 runs, 0 failed, 1 from before" in done.stderr
    (elsewhere := tmp_path / "elsewhere").mkdir()  # A cell's path starts from the table's folder.
    words = "../scale.py --input ../rows.jsonl --output ../out.jsonl --sweep factor=2,3 --native"
    done = cli("map", *words.split(), "--model", llama, "--dtype", "float32", cwd=elsewhere)
    assert done.returncode == 0 and "4 of 4 runs, 0 failed, 3 from before" in done.stderr
    assert swept.read_bytes().startswith(before)
    vectors = {1: np.load(tmp_path / "x.npy"), 2: np.array([5, 6])}
    assert products(swept) == {
        (row, factor): (x * factor).tolist() for row, x in vectors.items() for factor in (2, 3, 4)
    }


def test_another_sweep_or_a_changed_array_file_is_refused(mapping, swept, tmp_path):
    before = swept.read_bytes()
    for words, message in [
        ([], "a sweep over factor, and it is now over nothing"),
        (["--sweep", "factor=1", "--factor", 2], "factor is swept, and also given for all rows"),
    ]:
        done = mapping("scale.py", *words)
        assert done.returncode == 2 and message in done.stderr
    np.save(tmp_path / "x.npy", [9, 9])
    done = mapping("scale.py", "--sweep", "factor=2")
    assert done.returncode == 2 and "the .npy file that gave row 1 its x has changed" in done.stderr
    assert swept.read_bytes() == before


def test_files_come_from_cells_flags_and_sweeps_and_a_missing_one_fails_alone(mapping, tmp_path):
    (tmp_path / "add.py").write_text(
        "from tartlet_sdk import Array\n"
        "async def main(a: Array, b: Array, c: Array, d: int): return a[0] + b[0] + c[0] + d"
    )
    (tmp_path / "rows.csv").write_text("a\n@1.npy\n@2.npy\n")
    for number in (1, 10, 100, 200):
        np.save(tmp_path / f"{number}.npy", [number])
    words = "add.py", "--b", "@10.npy", "--sweep", "c=@100.npy,@200.npy", "--sweep", "d=0,1000"
    done = mapping(*words, source="rows.csv")
    assert done.returncode == 1 and "rows.csv, line 3: cannot read 2.npy" in done.stderr
    np.save(tmp_path / "2.npy", [2])
    assert mapping(*words, source="rows.csv").returncode == 0
    lines = read(tmp_path / "out.jsonl")
    sums = [a + 10 + c + d for a in (1, 2) for c in (100, 200) for d in (0, 1000)]
    assert sorted(line["result"] for line in lines) == sorted(sums)
    assert all(line["args"] == {"b": "@10.npy"} for line in lines)


def test_native_rows_have_numpy_and_the_model_and_meet_no_other_row(llama, tmp_path):
    (tmp_path / "odd.py").write_text(
        "import asyncio, sys, numpy\nfrom tartlet_sdk import *\nseen = []\n"
        "async def main(do: str):\n"
        "    seen.append(do)\n"
        "    if do == 'raise': 1 / 0\n"
        "    if do == 'exit': sys.exit(3)\n"
        "    if do == 'sleep': await asyncio.sleep(60)\n"
        "    if do == 'emit': print('said'); return emit(await receive())\n"
        "    reply = await Context().append(do).generate(3, ignore_eos=True)\n"
        "    return [seen, numpy.array(reply.tokens)]\n"
    )
    texts = ["raise", "exit", "sleep", "emit", "the dog", "what is"]
    write_rows(tmp_path / "rows.jsonl", [{"do": text} for text in texts])
    words = "--native odd.py --input rows.jsonl --output out.jsonl --timeout 3 --dtype float32"
    done = cli("map", *words.split(), "--model", llama, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "") and "said" in done.stderr
    *bad, emitted, first, second = by_row(tmp_path / "out.jsonl")
    assert [line["error"]["kind"] for line in bad] == ["failed", "failed", "timeout"]
    assert "odd.py, line 6: ZeroDivisionError" in bad[0]["error"]["message"]
    assert emitted["output"] == [None]
    for line, text in zip((first, second), texts[4:], strict=True):
        tokens = reference.greedy(llama, reference.tokenizer(llama).encode(text), 3)
        assert (line["result"], line["usage"]["generated_tokens"]) == ([[text], tokens], 3)


def test_a_lost_backend_is_not_the_failure_of_native_rows(llama, tmp_path):
    with half_done(tmp_path, "--model", llama, "--dtype", "float32", "--native") as process:
        children = psutil.Process(process.pid).children(recursive=True)
        next(child for child in children if "tartlet_backend" in child.cmdline()).kill()
        assert process.wait(60) == 1
        said = process.stderr.read()
    assert "The same command goes on" in said and "Traceback" not in said
    assert [line["result"] for line in by_row(tmp_path / "out.jsonl")] == [1, 4, 9, 16, 25, 36]


def test_a_full_disk_leaves_whole_lines(mapping, sample):
    before, room = sample.read_bytes(), sample.stat().st_size + 20
    done = mapping(
        "square.py",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        env={"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert done.returncode == 1 and "cannot write out.jsonl" in done.stderr
    assert sample.read_bytes() == before


def test_the_example_plots_three_techniques(client, tmp_path):
    words = f"--server {client.url} --questions 3 --samples 2 --max-tokens 4".split()
    command = [sys.executable, ROOT / "examples/accuracy.py", *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for technique in ("best-of-n", "self-consistency", "deepconf"):
        lines = read(tmp_path / f"accuracy/{technique}-2.jsonl")
        tokens = sum(line["usage"]["computed_tokens"] for line in lines) / 3
        assert f"{technique}, n=2: {tokens:.1f} tokens" in done.stdout
    assert (tmp_path / "accuracy/accuracy.png").read_bytes().startswith(b"\x89PNG")
