"""The routes as a plain HTTP client sees them, and the Python clients."""

import asyncio
import json

import httpx
import pytest

import tartlet
from stack import pages, wait_until
from tartlet import TartletError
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
        ("DELETE", "/v1/inferlets/chat", None, 400, "not an upload"),
        ("PUT", "/v1/inferlets/a%20b", None, 400, "can't name"),
        ("PUT", "/v1/inferlets/..%2Fx", None, 404, "Not Found"),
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
    assert "/v1/runs/{id}/input" in http.get("/openapi.json").json()["paths"]
    assert "openapi.json" in http.get("/docs").text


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
