"""More runs, requests, bytes and messages than a daemon takes."""

import asyncio
import json
import socket
import threading
import time
from contextlib import ExitStack

import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tartlet
from inside import refused
from stack import FUZZ, Guests, assert_nothing_in_use, wait_until
from tartlet import TartletError
from tartlet.daemon.api.admission import Nesting
from tartlet.files import json_size
from tartlet_sdk import emit, receive, store

LIMITS = {"max_runs": 2, "max_requests": 24, "upload_size": 1, "unread_space": 1}


@pytest.fixture(scope="module")
def small(llama):
    with tartlet.local(llama, keyless=True, buffer_space=48, **LIMITS) as client:
        yield client


@pytest.fixture
def guest(small, tmp_path):
    yield Guests(small, tmp_path)
    assert_nothing_in_use(small)


@pytest.fixture
def http(small):
    with httpx.Client(base_url=small.url, trust_env=False, timeout=60) as session:
        yield session


async def wait():
    return await receive()


def begin(url, length, start=b"", path="/v1/runs"):
    """A request whose body never ends."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=60)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n{length}"
    connection.sendall(head.encode() + b"\r\n\r\n" + start)
    return connection


def answer_of(connection):
    with connection:
        text = b""
        while not text.endswith(b"}}"):
            text += connection.recv(4096)
    return int(text.split()[1]), text.decode()


def test_a_run_too_many_gets_429_at_once_and_our_clients_try_again(guest, http, llama):
    client, args = guest.client, {"prompt": "the", "max_tokens": 2, "ignore_eos": True}
    usual, blockers = client.run("completion", **args), [guest.launch(wait), guest.launch(wait)]
    refusal = http.post("/v1/runs", json={"inferlet": "completion", "args": args})
    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    with pytest.raises(TartletError, match="--max-runs"):
        client.options(retry_for=0).run("completion", **args)
    theirs = openai.OpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0)
    with pytest.raises(openai.RateLimitError, match="--max-runs"):
        theirs.completions.create(model=str(llama), prompt="the")

    async def asynchronously():
        async with tartlet.AsyncClient(client.url) as other:
            return await (await other.launch("completion", **args)).result()

    def refusals():
        lines = http.get("/metrics").text.splitlines()
        return next(line for line in lines if 'status="429"' in line)

    for run in (lambda: client.run("completion", **args), lambda: asyncio.run(asynchronously())):
        before = refusals()

        def make_room(before=before):
            wait_until(lambda: refusals() != before)
            blockers.pop().cancel()

        threading.Thread(target=make_room).start()
        assert run() == usual
        blockers.append(guest.launch(wait))
    for run in blockers:
        run.cancel()


@pytest.mark.parametrize(
    ("count", "length", "words"), [(24, 10, "--max-requests"), (16, 1 << 20, "16 times")]
)
def test_requests_under_way_are_bounded_in_number_and_bytes(small, http, count, length, words):
    with ExitStack() as open_ones:
        for _ in range(count):
            open_ones.enter_context(begin(small.url, f"Content-Length: {length}"))
        refusal = wait_until(
            lambda: (r := http.post("/v1/runs", json={"inferlet": "x"})).status_code == 429 and r
        )
        assert words in refusal.text and refusal.headers["retry-after"]
        assert http.get("/health").status_code == 200
    wait_until(lambda: http.post("/v1/runs", json={"inferlet": "x"}).status_code == 404)


@pytest.mark.parametrize("path", ["/v1/runs", "/v1/chat/completions"])
@pytest.mark.parametrize(
    ("length", "start", "status", "words"),
    [
        ("Content-Length: 999999999", b"", 413, "--upload-size"),
        ("Transfer-Encoding: chunked", b"ffffff\r\n" + b" " * 1_100_000, 413, "--upload-size"),
        ("Content-Length: 99999", b'{"args": ' + b"[" * 200, 400, "nested 128 deep"),
    ],
    ids=["announced", "chunked", "nested"],
)
def test_a_body_is_refused_before_its_end(small, path, length, start, status, words):
    found, text = answer_of(begin(small.url, length, start, path))
    assert found == status and words in text


texts = st.text('[]{}"\\a', max_size=6)
values = st.recursive(texts, lambda inner: st.lists(inner) | st.dictionaries(texts, inner))


@settings(derandomize=True, max_examples=200 * FUZZ, deadline=None)
@given(values, st.integers(1, 9))
def test_nesting_is_followed_however_the_body_is_cut(value, size):
    def depth(value):
        members = value.values() if isinstance(value, dict) else value
        return 0 if isinstance(value, str) else 1 + max(map(depth, members), default=0)

    body, nesting = json.dumps(value).encode(), Nesting()
    pieces = [body[at : at + size] for at in range(0, len(body), size)]
    assert max(map(nesting.deepest_in, pieces)) == depth(value)


def test_input_that_a_guest_does_not_read_is_refused_until_it_does(guest, http):
    async def main():
        while not await store.get("go"):
            await asyncio.sleep(0.02)
        count = 0
        while await receive():
            count += 1
        return count

    async def go():
        await store.set("go", True)

    run, message = guest.launch(main), "x" * 300_000
    statuses = [http.post(f"/v1/runs/{run.id}/input", json=message).status_code for _ in range(4)]
    assert statuses == [204, 204, 204, 429]
    guest(go)
    run.send(message)
    run.close_input()
    assert run.result() == 4


async def talk(count: int):
    for number in range(count):
        emit([number, "x" * 100_000])
    await receive()


def test_a_client_that_does_not_read_slows_only_its_own_guest(guest, http):
    def emitted():
        return http.get(f"/v1/runs/{run.id}/events?follow=false").text.count('"output"')

    run = guest.launch(talk, count=400)
    run.close_input()
    wait_until(lambda: (before := emitted()) and (time.sleep(0.3) or emitted()) == before)
    assert guest.client.run("completion", prompt="the", max_tokens=3, ignore_eos=True)
    assert emitted() < 300  # Besides 4 MiB, the sockets' buffers hold some.
    assert [number for number, _ in run] == list(range(400))


def test_the_output_of_a_tenants_runs_is_bounded_together(guest):
    small, large = (guest.launch(talk, count=count).detach() for count in (150, 400))
    with pytest.raises(TartletError, match="--buffer-space"):
        guest.client.attach(large).result()
    (run := guest.client.attach(small)).close_input()
    assert len(list(run)) == 150


@given(st.text())
@settings(derandomize=True, max_examples=200 * FUZZ)
def test_json_counts_by_its_letters_however_they_are_spelled(text):
    for ascii in True, False:
        assert json_size(json.dumps([text], ensure_ascii=ascii)) == len(text.encode()) + 4


def test_limits_count_letters_and_not_their_escapes(guest):
    async def main(text: str):
        await store.set("long", text)
        with refused("limit-exceeded", "1,200,002 bytes"):
            await store.set("longer", text + text[:200_000])
        assert await store.get("long") == text and await store.delete("long")
        emit("stored")
        return await receive() == text

    run = guest.launch(main, text=(text := "ж" * 400_000))
    next(iter(run))
    run.send(text)
    assert run.result() is True


def test_head_answers_as_get_does_even_for_a_stream_that_never_ends(guest, http):
    run = guest.launch(wait)
    for path in "/health", "/", "/v1/status", f"/v1/runs/{run.id}/events", "/v1/runs/none":
        with http.stream("GET", path) as whole:
            expected = whole.status_code, whole.headers["content-type"], b""
        head = http.head(path)
        assert (head.status_code, head.headers["content-type"], head.content) == expected
    run.cancel()
