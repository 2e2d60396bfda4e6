"""The routes as a plain HTTP client sees them, and the Python clients."""

import asyncio
import gc
import json
import re
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

import tartlet
from stack import pages, wait_until
from tartlet import TartletError
from tartlet.config import Settings
from tartlet.daemon.runs import records
from tartlet_sdk import Context, Model, emit, receive

ECHO = b'''"""Echo messages."""
from tartlet_sdk import emit, receive
async def main(greeting: str = "hi"):
    print("log line")
    emit(greeting)
    count = 0
    while (message := await receive()) is not None:
        emit(message)
        count += 1
    return count
'''


@pytest.fixture
def http(client):
    with httpx.Client(base_url=client.url, timeout=60, trust_env=False) as session:
        session.put("/v1/inferlets/echo", content=ECHO).raise_for_status()
        yield session


def events(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: "))


def test_a_run_answers_with_its_result_or_its_error(http):
    args = {"prompt": "the", "max_tokens": 3, "ignore_eos": True}
    answer = http.post("/v1/runs", json={"inferlet": "completion", "args": args}).json()
    assert set(answer) == {"id", "usage", "result"} and answer["usage"]["generated_tokens"] == 3
    answer = http.post("/v1/runs", json={"inferlet": "completion"}).json()
    assert set(answer) == {"id", "usage", "error"} and answer["error"]["kind"] == "bad-arguments"


def test_events_stream_and_can_be_read_again_from_a_cursor(http):
    with http.stream("POST", "/v1/runs", json={"inferlet": "echo", "stream": True}) as response:
        stream = events(response.iter_lines())
        seen = [next(stream) for _ in range(4)]
        id = seen[0]["value"]
        assert [run["id"] for run in http.get("/v1/runs").json()["runs"]] == [id]
        http.post(f"/v1/runs/{id}/input", json="a\n\ndata: b").raise_for_status()
        assert http.post(f"/v1/runs/{id}/input", content="null").status_code == 400
        http.delete(f"/v1/runs/{id}/input").raise_for_status()
        seen += stream
    types = [event["type"] for event in seen if event["type"] != "receiving"]
    assert types == ["started", "log", "output", "output", "usage", "result"]
    assert (seen[4]["value"], seen[-1]["value"]) == ("a\n\ndata: b", 1)
    assert list(events(http.get(f"/v1/runs/{id}/events?cursor=2").text.split("\n"))) == seen[2:]
    assert http.post(f"/v1/runs/{id}/input", json=1).status_code == 409


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", "/v1/runs", {"inferlet": "chta"}, 404, "Did you mean chat"),
        ("POST", "/v1/runs", {"inferlet": "chat", "model": "gpt"}, 404, "Served:"),
        ("POST", "/v1/runs", {"inferlet": "chat", "priority": 256}, 400, "priority"),
        ("POST", "/v1/runs", {"inferlet": "chat", "arg": {}}, 400, "arg"),
        ("DELETE", "/v1/runs/nothing", None, 404, "no run"),
        ("POST", "/v1/runs/nothing/detach", None, 404, "no run"),
        ("GET", "/v1/inferlets/chta/source", None, 404, "Did you mean chat"),
        ("GET", "/page/..%2Froutes.py", None, 404, "has no file"),
        ("DELETE", "/v1/inferlets/chat", None, 400, "not an upload"),
        ("PUT", "/v1/inferlets/a%20b", None, 400, "can't name"),
        ("PUT", "/v1/inferlets/..%2Fx", None, 404, "no route PUT"),
        ("PUT", "/v1/inferlets/empty", None, 422, "no `async def main"),
    ],
)
def test_a_wrong_request_gets_its_cause(http, method, path, body, status, words):
    response = http.request(method, path, json=body)
    assert response.status_code == status and words in response.json()["error"]["message"]


def test_status_health_and_the_openapi_page(http, llama):
    assert http.get("/health").json() == {"status": "ok"}
    model = http.get("/v1/status").json()["models"][0]
    assert model["name"] == str(llama) and model["backend_pid"] > 0
    assert set(model["pages"]) == {"total", "free", "cached", "in_use", "swapped"}
    paths, docs = http.get("/openapi.json").json()["paths"], http.get("/docs")
    assert "/v1/runs/{id}/input" in paths
    assert "default-src 'none'" in docs.headers["Content-Security-Policy"]
    links = re.findall(r'(?:href|src)="([^"]*)"', docs.text)
    assert "openapi.json" in links and not [link for link in links if "//" in link]
    assert all(http.get(link).is_success for link in links)


def test_an_exact_version_runs_after_a_newer_upload(client, tmp_path):
    refs = []
    for number in (1, 2):
        (tmp_path / "number.py").write_text(f"async def main(): return {number}")
        refs.append(client.upload(tmp_path / "number.py"))
    assert [client.run(ref) for ref in ("number", *refs)] == [2, 1, 2]


@pytest.mark.parametrize("stream", [False, True])
def test_a_run_ends_when_its_client_goes_away(http, client, tmp_path, stream):
    (tmp_path / "forever.py").write_text(
        "from tartlet_sdk import *\nasync def main():\n while True:\n"
        "  await Context().append(range(300)).generate(ignore_eos=True)"
    )
    with pytest.raises(httpx.ReadTimeout):
        body = {"inferlet": client.upload(tmp_path / "forever.py"), "stream": stream}
        http.post("/v1/runs", json=body, timeout=1)
    wait_until(lambda: not http.get("/v1/runs").json()["runs"])
    assert http.get("/v1/runs?all=true").json()["runs"][-1]["state"] == "failed"
    assert pages(client)["in_use"] == 0


def test_a_run_that_is_collected_during_another_request_ends_and_blocks_nothing(guest, http):
    async def main():
        await asyncio.sleep(1000)

    run = guest.launch(main)
    run.cycle = run
    lock = guest.client._http._transport._pool._optional_thread_lock  # Each request takes it.
    with ThreadPoolExecutor(1) as thread, lock:
        del run
        thread.submit(gc.collect).result(timeout=20)
    wait_until(lambda: not http.get("/v1/runs").json()["runs"])


def test_a_cookie_that_comes_with_a_runs_events_goes_with_its_input():
    cookies = []

    class Balancer(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            cookies.append(self.headers["cookie"])
            self.send_response(204 if cookies[1:] else 200)
            self.send_header("content-type", "text/event-stream")
            self.send_header("set-cookie", "route=a; Path=/")
            self.end_headers()
            self.wfile.write(b"" if cookies[1:] else b'data: {"type": "started", "value": "1"}\n\n')

    with HTTPServer(("127.0.0.1", 0), Balancer) as server, ThreadPoolExecutor(1) as thread:
        server.timeout = 10
        thread.submit(lambda: [server.handle_request() for _ in range(2)])
        with tartlet.Client(f"127.0.0.1:{server.server_port}") as client:
            client.launch("any").send(1)
    assert cookies == [None, "route=a"]


def test_options_choose_the_model_and_a_timeout(guest, llama, thinker):
    async def main(wait: bool = False):
        context = await Context().append([1]).prefill()
        if wait:
            emit(await receive())
        return context.model.name, Model.names()

    assert guest.on(thinker.name)(main) == [str(thinker), [str(thinker), str(llama)]]
    guest.client = guest.client.options(priority=5).options(timeout=0.3)
    with pytest.raises(TartletError) as error:
        guest(main, wait=True)
    assert error.value.kind == "timeout"


def test_the_async_client(http, client, tmp_path):
    (tmp_path / "double.py").write_text("async def main(inferlet: int): return 2 * inferlet")

    async def use():
        async with tartlet.AsyncClient(client.url) as remote:
            ref = await remote.upload(tmp_path / "double.py", name="twice")
            doubles = await asyncio.gather(*(remote.run(ref, inferlet=n) for n in range(120)))
            assert doubles == list(range(0, 240, 2))
            run = await remote.launch("echo", greeting="yo")
            await run.send([1])
            await run.close_input()
            assert [value async for value in run] == ["yo", [1]]
            assert (await run.result(), run.usage["computed_tokens"]) == (1, 0)
            run = await remote.launch("echo")
            await run.cancel()
            with pytest.raises(TartletError, match="killed"):
                await run.result()
            with pytest.raises(TartletError, match="no inferlet"):
                await remote.launch("nothing")

    asyncio.run(use())


@pytest.mark.parametrize("way", ["at once", "streaming", "later"])
def test_a_detached_run_outlives_its_connection(http, way):
    body = {"inferlet": "echo", "detach": way != "later", "stream": way != "at once"}
    with http.stream("POST", "/v1/runs", json=body) as response:
        if way == "at once":
            assert response.status_code == 202
            id = json.loads(response.read())["id"]
        else:
            id = next(stream := events(response.iter_lines()))["value"]
        if way == "later":
            assert not http.get(f"/v1/runs/{id}").json()["detached"]
            http.post(f"/v1/runs/{id}/detach").raise_for_status()
            stream.close()
    # A run that is not detached, and whose connection closed later, shows that it was noticed.
    with http.stream("POST", "/v1/runs", json={"inferlet": "echo", "stream": True}):
        pass
    (run,) = wait_until(lambda: len(runs := http.get("/v1/runs").json()["runs"]) < 2 and runs)
    assert (run["id"], run["state"], run["detached"]) == (id, "running", True)
    http.post(f"/v1/runs/{id}/input", json="still here").raise_for_status()
    http.delete(f"/v1/runs/{id}/input").raise_for_status()
    seen = list(events(http.get(f"/v1/runs/{id}/events").text.split("\n")))
    assert [event["value"] for event in seen if event["type"] == "output"] == ["hi", "still here"]
    state = http.get(f"/v1/runs/{id}").json()
    assert (state["state"], state["result"], state["usage"]["computed_tokens"]) == ("done", 1, 0)
    assert http.get(f"/v1/runs/{id}/events?cursor={len(seen) + 1}").status_code == 400


def test_attaching_at_the_cursor_loses_and_repeats_nothing(http, client):
    run, seen = client.launch("echo"), []
    for number in range(5):
        run.send(number)  # Its echo is on its way, or unread, when the run is left.
        seen.append(next(iter(run)))
        id = run.detach()
        with pytest.raises(TartletError, match="is detached"):
            run.result()
        with client.attach(id) as passing:
            assert next(iter(passing)) == "hi"
        run = client.attach(id, run.cursor)
    run.close_input()
    assert seen + list(run) == ["hi", *range(5)] == list(client.attach(id))
    late = client.attach(id, run.cursor)
    assert (list(late), late.result(), late.usage) == ([], 5, run.usage)
    with pytest.raises(TartletError, match="no run"):
        client.attach("nothing")


def test_the_async_client_detaches_and_attaches(http, client):
    async def use():
        async with tartlet.AsyncClient(client.url) as remote:
            async with await remote.launch("echo") as first:
                assert await anext(aiter(first)) == "hi"
                await first.send("unread")
                id = await first.detach()
            run = await remote.attach(id, first.cursor)
            assert await anext(aiter(run)) == "unread"
            await run.cancel()
            again = await remote.attach(id)
            with pytest.raises(TartletError, match="killed"):
                await again.result()

    asyncio.run(use())


def test_detached_runs_are_forgotten_only_for_their_tenants_newer_ones(monkeypatch):
    monkeypatch.setattr(records, "KEPT_RUNS", 2)
    kept = records.Records(Settings())
    other, running, *ending = [records.Record(tenant) for tenant in "baaaa"]
    passing = [records.Record("a") for _ in range(3)]
    for record in (other, running, *ending, *passing):
        kept.add(record)
        record.detached = record not in passing
    for record in (other, *ending, *passing):
        record.add("result", "null")
    assert kept.of("a") == {running, *ending[1:], *passing[1:]} and kept.of("b") == {other}
    monkeypatch.setattr(records, "KEPT_BYTES", 500)
    running.add("result", json.dumps("x" * 1000))
    assert kept.of("a") == {running, *passing[1:]}
