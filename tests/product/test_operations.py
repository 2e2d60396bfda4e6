"""Metrics, and a backend that runs apart from its daemon."""

import asyncio
import json
import re
import secrets
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue

import grpc
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import reference
import tartlet
from inside import refused
from outside import command, rejected
from stack import ROOT, TARTLET, Guests, all_ended, assert_nothing_in_use, cli, serve, wait_until
from tartlet import Client, TartletError
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol.backend_pb2_grpc import BackendStub
from tartlet_backend.protocol.endpoint import CHUNK_BYTES, Endpoint
from tartlet_sdk import Context, Sampler, emit, receive

SECRET = secrets.token_hex(16)


class Remote:
    """`tartlet backend`."""

    def __init__(self, model, *words, stderr=None):
        self._words = "--model", model, "--dtype", "float32", "--backend-secret", SECRET, *words
        self.port, self._stderr = 0, stderr

    def start(self, *more):
        line = [TARTLET, "backend", "--port", str(self.port), *map(str, self._words + more)]
        self.process = subprocess.Popen(
            line, stdout=subprocess.PIPE, stderr=self._stderr, text=True
        )
        with self.process.stdout as out:
            found = re.fullmatch(r"listening on (grpcs?://127.0.0.1:(\d+))\n", out.readline())
        self.url, self.port = found.groups()
        (self.child,) = psutil.Process(self.process.pid).children()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.process.terminate()
        assert self.process.wait(30) == 0 and all_ended([self.child])

    @contextmanager
    def stub(self):
        with Endpoint(f"127.0.0.1:{self.port}").channel(grpc) as channel:
            yield BackendStub(channel)


@pytest.fixture(scope="module")
def remote(own_settings, llama, data):
    with (data / "backend.log").open("w") as log, Remote(llama, stderr=log) as remote:
        yield remote


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("front")


@pytest.fixture(scope="module")
def front(remote, data):
    """The client of a daemon that has no backend of its own."""
    words = "--backend", remote.url, "--backend-secret", SECRET, "--data-dir", data
    with ExitStack() as stack:
        log = stack.enter_context((data / "log").open("w"))
        url, _ = stack.enter_context(serve(*words, "--snapshot-space", 4, stderr=log))
        yield stack.enter_context(Client(url))


@pytest.fixture
def afar(front, tmp_path):
    yield Guests(front, tmp_path)
    assert_nothing_in_use(front)


def families(client):
    answer = client._http.get("/metrics")
    assert answer.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    return list(text_string_to_metric_families(answer.text))


def scrape(client):
    """By name and labels, but for the prefix and the one model."""
    found = {}
    for sample in (sample for family in families(client) for sample in family.samples):
        labels = (value for name, value in sample.labels.items() if name != "model")
        found[" ".join([sample.name.removeprefix("tartlet_"), *labels])] = sample.value
    return found


def growth(before, after):
    return {name: value - before.get(name, 0) for name, value in after.items()}


def test_the_counters_grow_by_what_the_runs_have_used(afar, front):
    async def write(fail: bool):
        await Context().append(range(20, 90)).generate(10, ignore_eos=True)
        assert not fail

    before, steps, usages = scrape(front), front.status()["models"][0]["steps"], []
    for fail in (False, False, True):
        run = afar.launch(write, fail=fail)
        list(run.events())
        usages.append(run.usage)
    with rejected("not-found"):
        front.run("nothing")
    grown = growth(before, scrape(front))
    computed, cached = (sum(u[f"{kind}_tokens"] for u in usages) for kind in ("computed", "cached"))
    assert (computed, cached) == (3 * (70 + 9) - 128, 128)
    expected = {
        "computed_tokens_total": computed,
        "cached_tokens_total": cached,
        "batch_tokens_sum": computed,
        "batch_tokens_count": front.status()["models"][0]["steps"] - steps,
        "batch_tokens_bucket 1.0": 27,
        "batch_tokens_bucket 8.0": 29,
        "batch_tokens_bucket 128.0": 30,
        "batch_tokens_bucket +Inf": 30,
        "batch_sequences_sum": 30,
        "time_to_first_token_seconds_count": 3,
        "time_per_token_seconds_count": 3,
        "ended_runs_total done": 2,
        "ended_runs_total failed": 1,
        "refused_requests_total 404": 1,
    }
    assert {name: grown[name] for name in expected} == expected
    runs = front._ask("GET", "runs", params={"all": True})["runs"][-3:]
    first, each = (grown[f"time_{name}_token_seconds_sum"] for name in ("to_first", "per"))
    assert 0 < first < first + 9 * each < sum(run["ended_at"] - run["started_at"] for run in runs)


def test_the_gauges_show_what_a_run_holds_and_the_cpu_time_that_it_took(afar, front):
    async def hold():
        contexts = [await Context(prefix_cache=False).append([n] * 40).prefill() for n in (5, 6)]
        emit(sum(range(500_000)) and len(contexts))
        await receive()

    worker = psutil.Process(front.status()["workers"][0]["pid"])
    before, spent = scrape(front), sum(worker.cpu_times()[:2])
    run = afar.launch(hold)
    next(iter(run))
    now, pages = scrape(front), front.status()["models"][0]["pages"]
    assert (now["running_runs"], now["backend_up"], now["pages in_use"]) == (1, 1, 6)
    assert [now[f"sequences {state}"] for state in ("idle", "queued", "active")] == [2, 0, 0]
    assert now["pages free"] + now["pages cached"] + 6 == pages["total"] == 32768 // 16
    cpu = growth(before, now)["guest_cpu_seconds_total"]
    assert 0 < cpu <= sum(worker.cpu_times()[:2]) - spent + 0.05  # The kernel counts in ticks.
    run.cancel()
    now = scrape(front)
    assert (now["running_runs"], now["pages in_use"]) == (0, 0)


def test_each_model_has_its_series_and_the_manual_names_them_all(client, llama, thinker):
    manual = (ROOT / "docs/operations.md").read_text()
    for family in families(client):
        name = family.name.removeprefix("tartlet_") + "_total" * (family.type == "counter")
        assert f"`{name}`" in manual and family.documentation
        models = {sample.labels.get("model") for sample in family.samples}
        assert models <= {None} or models == {str(llama), str(thinker)}


def test_a_backend_elsewhere_gives_the_tokens_of_a_local_one(afar, client, tmp_path):
    async def write():
        context = Context().user("the quick brown fox " * 5)
        samplers = None, Sampler(seed=1)
        return [(await context.fork().generate(24, sampler=s)).tokens for s in samplers]

    assert afar(write) == Guests(client, tmp_path)(write)
    (model,) = afar.client.status()["models"]
    assert (model["name"], model["backend_pid"]) == (client.status()["models"][0]["name"], None)


def test_snapshots_pass_through_it_and_lie_in_the_daemons_folder(afar, data, llama):
    async def save():
        words = [3 + n % 250 for n in range(1000)]
        context = Context().append(words)
        await context.save("long")
        with refused("limit-exceeded", "--snapshot-space"):
            for number in range(9):
                await context.save(f"more-{number}")
        return words

    async def load():
        with refused("not-found"):
            await Context.load("absent")
        with refused("damaged", "'broken'"):
            await Context.load("broken")
        return (await (await Context.load("long")).generate(4, ignore_eos=True)).tokens

    words, folder = afar(save), data / "snapshots/default"
    whole = (folder / "long.safetensors").read_bytes()
    assert len(list(folder.iterdir())) == (4 << 20) // len(whole)
    (folder / "broken.safetensors").write_bytes(whole[:-1] + b"?")
    assert afar(load) == reference.greedy(llama, words, 4)
    assert afar.usage["computed_tokens"] == 4
    shutil.rmtree(folder)


def test_it_takes_no_path_from_a_daemon(remote, tmp_path):
    (mine := tmp_path / "mine.safetensors").write_bytes(b"mine")
    how = {"metadata": Endpoint("", SECRET).metadata, "timeout": 30}
    with remote.stub() as stub:
        for path in (str(mine), f"default/{'../' * 9}{mine}", f"..{mine}", ""):
            with pytest.raises(grpc.RpcError, match="takes no path"):
                stub.PutSnapshot(iter([pb.Chunk(path=path, data=b"theirs")]), **how)
            with pytest.raises(grpc.RpcError, match="takes no path"):
                list(stub.TakeSnapshot(pb.Chunk(path=path), **how))
            for order in (
                {"save": pb.Save(path=path, space=1 << 20)},
                {"load": pb.Load(path=path)},
            ):
                commands = pb.Commands()
                commands.commands.add(open_run={"run": 1, "tenant": "default"})
                commands.commands.add(create={"run": 1, "sequence": 2})
                commands.commands.add(forward={"id": 3, "sequence": 2} | order)
                frames = SimpleQueue()
                frames.put(commands)
                (progress,) = next(stub.Connect(iter(frames.get, None), **how)).progress
                frames.put(None)
                assert progress.error.kind == "denied"
        sent, file = secrets.token_bytes(2 * CHUNK_BYTES + 1), pb.Chunk(path="default/passing")
        stub.PutSnapshot(iter([file, pb.Chunk(data=sent)]), **how)
        assert b"".join(chunk.data for chunk in stub.TakeSnapshot(file, **how)) == sent
        with pytest.raises(grpc.RpcError, match="No such file"):
            list(stub.TakeSnapshot(file, **how))
    assert mine.read_bytes() == b"mine"


def test_its_log_has_the_form_of_the_daemons(remote, data):
    frame = pb.Commands(commands=[{"close_run": 1}])  # Which was never opened.
    with remote.stub() as stub:
        list(stub.Connect(iter([frame]), metadata=Endpoint("", SECRET).metadata, timeout=30))
    entry = json.loads((data / "backend.log").read_text().splitlines()[-1])
    assert entry["level"] == "error" and "broke the protocol" in entry["event"]
    assert entry["traceback"].endswith("KeyError: 1")


@pytest.mark.parametrize("secret", ["", SECRET[:-1]], ids=["none", "wrong"])
def test_no_call_is_answered_without_the_secret(remote, secret):
    how = {"metadata": Endpoint("", secret).metadata, "timeout": 30}
    with remote.stub() as stub:
        for method in pb.DESCRIPTOR.services_by_name["Backend"].methods:
            request = getattr(pb, method.input_type.name)()
            with pytest.raises(grpc.RpcError) as error:
                call = getattr(stub, method.name)
                list(call(iter([request]) if method.client_streaming else request, **how))
            assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_daemon_with_the_wrong_secret_does_not_start(remote):
    done = cli(
        "serve", "--port", 0, "--backend", remote.url, "--backend-secret", "wrong", timeout=60
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.count("\n") == 1 and "has another secret" in done.stderr


def failure_of(**settings):
    """Of the first contact, which a daemon and a native run make alike."""

    async def contact():
        async with tartlet.native(**{"backend_secret": SECRET} | settings):
            pass

    with pytest.raises(TartletError) as error:
        asyncio.run(contact())
    return error.value.message


def test_a_backend_that_cannot_be_used_is_explained(remote):
    assert "TARTLET_BACKEND_SECRET" in failure_of(backend=remote.url, backend_secret=None)
    assert "grpc://HOST:PORT" in failure_of(backend=f"127.0.0.1:{remote.port}")
    assert "a certificate" in failure_of(backend=remote.url.replace("grpc", "grpcs"))
    assert "the same model" in failure_of(backend=[remote.url, remote.url])
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert "Start it first" in failure_of(backend=f"grpc://127.0.0.1:{silent.getsockname()[1]}")


def test_a_backend_that_cannot_start_says_why(llama, tmp_path):
    (text := tmp_path / "text.pem").write_text("no certificate")
    secret = "--backend-secret", SECRET
    for words, message in [
        ([], "TARTLET_BACKEND_SECRET"),
        (["--backend-secret", "short"], "16 characters"),
        ([*secret, "--model", tmp_path], "one --model"),
        ([*secret, "--tls-cert", text], "go together"),
        ([*secret, "--tls-cert", text, "--tls-key", text], "not a certificate"),
    ]:
        status, _, error = command("backend", "--port", 0, "--model", llama, *words)
        assert status == 2 and message in error and error.count("\n") == 1


def certificate(folder, name):
    pair = folder / f"{name}.crt", folder / f"{name}.key"
    line = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    names = "-subj", "/CN=backend", "-addext", "subjectAltName=IP:127.0.0.1"
    files = "-out", pair[0], "-keyout", pair[1]
    subprocess.run([*line.split(), *names, *files], check=True, capture_output=True)
    return pair


def test_tls_serves_private_and_native_runs_that_trust_its_certificate(llama, tmp_path):
    (ours, key), (other, _) = certificate(tmp_path, "ours"), certificate(tmp_path, "other")
    (path := tmp_path / "resume.py").write_text("""from tartlet_sdk import Context
async def main(first: bool = False):
    context = Context().append([5, 6, 7]) if first else await Context.load("story")
    await context.generate(4, ignore_eos=True)
    await context.save("story")
    return context.tokens
""")
    with Remote(llama, "--tls-cert", ours, "--tls-key", key) as remote:
        env = {"TARTLET_BACKEND_SECRET": SECRET, "TARTLET_DATA_DIR": str(tmp_path)}
        reach = "--backend", remote.url, "--backend-ca", ours
        for words, count in (([path, "--first"], 4), (["--native", path], 8)):
            done = cli("run", *reach, *words, env=env, timeout=120)
            assert (done.returncode, done.stderr) == (0, "")
            assert json.loads(done.stdout)[3:] == reference.greedy(llama, [5, 6, 7], count)
        assert (tmp_path / "snapshots/default/story.safetensors").exists()
        for trusted in (None, other):
            assert "give --backend-ca" in failure_of(backend=remote.url, backend_ca=trusted)
        assert "holds no certificate" in failure_of(backend=remote.url, backend_ca=key)
        assert "write grpcs://" in failure_of(backend=remote.url.replace("grpcs", "grpc"))
        wrong = {"backend_ca": ours, "backend_secret": "wrong"}
        assert "another secret" in failure_of(backend=remote.url, **wrong)


def test_a_generation_goes_on_when_its_backend_is_killed_and_started_again(afar, remote, data):
    async def write(pause: bool):
        tokens = []
        async for step in Context().append([5, 6, 7]).stream(400, ignore_eos=True):
            tokens.append(step.token)
            if pause and len(tokens) == 3:  # The backend then stops short of the end.
                emit("paused")
                await receive()
        return tokens

    expected, run = afar(write, pause=False), afar.launch(write, pause=True)
    assert next(iter(run)) == "paused"
    remote.child.kill()
    assert remote.process.wait(30) == 1
    wait_until(lambda: scrape(afar.client)["backend_restarts_total"] == 1)
    assert scrape(afar.client)["backend_up"] == 0
    assert afar.client._http.get("/health").status_code == 503
    run.send("go on")
    remote.start()
    assert run.result() == expected
    wait_until(lambda: afar.client._http.get("/health").is_success)
    assert scrape(afar.client)["computed_tokens_total"] == 3 + 399
    events = [json.loads(line)["event"] for line in (data / "log").read_text().splitlines()]
    assert [e for e in events if e.startswith("backend")] == ["backend lost", "backend back"]
