"""Keys, and the walls between tenants."""

import asyncio
import errno
import hashlib
import json
import re
import shutil
import socket
from contextlib import ExitStack

import httpx
import openai
import pytest

from inside import refused
from outside import command, rejected
from stack import TESTS, Guests, assert_nothing_in_use, cli, serve, wait_until
from tartlet import Client, TartletError, logs
from tartlet.config import Settings, flag, load_settings
from tartlet.config.settings import QUOTAS
from tartlet.daemon.api.app import guarded_app
from tartlet.daemon.api.authentication import OPEN_PATHS, Who
from tartlet.daemon.auth.key_file import KeyFile
from tartlet.daemon.auth.keyring import Keyring
from tartlet.private import private_daemon
from tartlet_sdk import Context, Inferlet, emit, publish, receive, spawn, store, subscribe

SAMPLE = TESTS / "data/keys-1.json"
SAMPLE_KEY = "tartlet_2495067e_7a39d18710d8d695ab8294159f448456d39acb07ccc09f23"  # Ada's.
SAMPLE_REVOKED = "tartlet_0dbed5b1_0d3b17191812a8a5d0326ad95b13e36234f61b1121d15e13"
NASTY = 'one\n{"event": "forged"}\r\x1b[2J\x9b31m\u2028\u202e\x7f'
CONFIG = """
[tenants.small]
max_runs = 2
max_priority = 10
guest_tokens = 64
buffer_space = 1
upload_space = 0
store_space = 0
snapshot_space = 0

[tenants.hasty]
run_timeout = 0.01

[tenants.single]
max-requests = 1

[tenants.heavy]
weight = 2.5
tenant_tokens = 64

[tenants.mistyped]
max_runs = 1
"""


class Team:
    """A daemon with keys. Ada's comes from the sample file."""

    def __init__(self, url, folder, stack):
        self.url, self.folder, self._stack = url, folder, stack
        self.keys = KeyFile(folder)

    def client(self, key):
        return self._stack.enter_context(Client(self.url, key)).options(retry_for=0)

    def member(self, tenant):
        client = self.client(SAMPLE_KEY if tenant == "ada" else self.keys.create(tenant)[1])
        (folder := self.folder / "guests" / tenant).mkdir(parents=True, exist_ok=True)
        return Guests(client, folder)

    def log(self):
        return (self.folder / "log").read_text()

    def events(self, name, **fields):
        entries = map(json.loads, self.log().splitlines())
        return [e for e in entries if e["event"] == name and fields.items() <= e.items()]


@pytest.fixture(scope="module")
def team(own_settings, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    shutil.copy(SAMPLE, folder / "keys.json")
    for tenant in ("small", "hasty", "single", "heavy"):
        KeyFile(folder).create(tenant)
    (folder / "team.toml").write_text(CONFIG)
    words = "--model", llama, "--dtype", "float32", "--config", folder / "team.toml"
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        url, _ = stack.enter_context(serve(*words, "--data-dir", folder, stderr=log))
        yield (team := Team(url, folder, stack))
        assert_nothing_in_use(team.client(SAMPLE_KEY))


@pytest.fixture(scope="module")
def ada(team):
    return team.member("ada")


@pytest.fixture(scope="module")
def bob(team):
    return team.member("bob")


def program(folder, body, parameters=""):
    (path := folder / "mine.py").write_text(f"async def main({parameters}):\n    {body}\n")
    return path


def names(client, things):
    return [thing["name"] for thing in client._ask("GET", things)[things]]


def runs(client):
    return {run["id"]: run for run in client._ask("GET", "runs", params={"all": True})["runs"]}


async def echo():
    with await Context().append([7] * 20).prefill():
        emit("ready")
        return await receive()


def waiting(guests):
    run = guests.launch(echo)
    assert next(iter(run)) == "ready"
    return run


def test_a_key_is_shown_once_stored_hashed_and_works_at_once(team):
    made = cli("keys", "create", "carol", "--note", NASTY, "--data-dir", team.folder)
    (key,) = made.stdout.splitlines()
    id, secret = re.fullmatch("tartlet_([0-9a-f]{8})_([0-9a-f]{48})", key).groups()
    assert team.client(key).status()["models"]
    stored = team.keys.path.read_text()
    assert hashlib.sha256(key.encode()).hexdigest() in stored
    assert team.keys.path.stat().st_mode & 0o077 == 0

    _, table, _ = command("keys", "list", "--data-dir", team.folder)
    _, as_json, _ = command("keys", "list", "--json", "--data-dir", team.folder)
    assert table.splitlines()[-1].split()[:2] == [id, "carol"]
    assert table.replace("\n", "").isprintable()
    assert json.loads(as_json)[-1].items() >= {"id": id, "tenant": "carol", "note": NASTY}.items()
    assert secret not in stored + table + as_json + made.stderr + team.log()


def test_mistakes_with_keys_change_nothing(tmp_path):
    folder = "--data-dir", tmp_path / "new"
    for words, message in [
        (["create", "../ada"], "can't name a tenant"),
        (["create", "Ada"], "lower-case"),
        (["revoke", "12345678"], "has no key '12345678'"),
    ]:
        status, out, error = command("keys", *words, *folder)
        assert (status, out) == (2, "") and message in error
    assert "has no keys" in command("keys", "list", *folder)[2]
    assert not (tmp_path / "new").exists()


def test_the_keys_of_format_1_still_open_and_close_the_door(team):
    assert team.client(SAMPLE_KEY).status()["models"]
    with rejected("denied", "revoked"):
        team.client(SAMPLE_REVOKED).status()


def test_every_route_but_the_pages_and_health_needs_a_key(team):
    with httpx.Client(base_url=team.url, trust_env=False) as http:
        paths = http.get("/openapi.json").json()["paths"]
        assert {"/metrics", "/v1/runs", "/v1/chat/completions"} <= paths.keys()
        for path in [*OPEN_PATHS, "/page/main.js"]:
            assert http.get(path).status_code == 200
        for path in paths.keys() - {"/health"}:
            for method in paths[path]:
                for given in ("", "Bearer", f"Basic {SAMPLE_KEY}", f"Bearer {SAMPLE_KEY[:-1]}"):
                    headers = {"Authorization": given} if given else {}
                    answer = http.request(method, re.sub("{.*}", "x", path), headers=headers)
                    assert answer.status_code == 401, (method, path, given)
                    assert answer.headers["WWW-Authenticate"] == "Bearer"
        by_name = {"Authorization": f"bearer {SAMPLE_KEY}", "Host": "llm.example"}
        assert http.get("/v1/status", headers=by_name).status_code == 200
    with pytest.raises(openai.AuthenticationError, match="doesn't know that API key"):
        openai.OpenAI(base_url=f"{team.url}/v1", api_key="sk-other").models.list()


def test_revoking_ends_the_runs_and_streams_of_that_key_alone(team, llama):
    async def parent():
        await spawn(Inferlet(source="import asyncio\nasync def main(): await asyncio.sleep(600)"))
        emit("ready")
        await receive()

    lost, kept = team.member("dave"), team.member("dave")
    detached = lost.launch(parent)
    assert next(iter(detached)) == "ready"
    detached.detach()
    streamed, survivor = waiting(lost), waiting(kept)
    watcher = lost.client.attach(survivor.id)
    assert next(iter(watcher)) == "ready"
    body = "import asyncio, tartlet_sdk; tartlet_sdk.emit('so'); await asyncio.sleep(600)"
    lost.client.upload(program(lost.folder, body, "messages"))
    chat = openai.OpenAI(base_url=f"{team.url}/v1", api_key=lost.client.api_key).chat.completions
    messages = [{"role": "user", "content": "hi"}]
    chunks = chat.create(model=f"mine@{llama.name}", messages=messages, stream=True)

    status, _, told = command("keys", "revoke", lost.client.api_key, "--data-dir", team.folder)
    assert status == 0 and lost.client.api_key not in told
    for ended in (streamed.result, watcher.result, kept.client.attach(detached.id).result):
        with rejected("denied", "revoked"):
            ended()
    with pytest.raises(openai.APIError, match="revoked"):
        list(chunks)
    with rejected("denied", "revoked"):
        lost.client.status()
    wait_until(
        lambda: [i for i, r in runs(kept.client).items() if not r["ended_at"]] == [survivor.id]
    )
    survivor.send("still here")
    assert survivor.result() == "still here" and "mine" in names(kept.client, "inferlets")
    assert len(runs(kept.client)) == 5 and team.events("key revoked", tenant="dave")


def door(folder, source=KeyFile, **settings):
    """The daemon's gate in this process, before one route. Gives the app, its keyring, a `get`."""
    keyring = Keyring(source(folder))
    app = guarded_app(Settings(**settings), keyring)

    @app.get("/")
    async def page():
        return "page"

    @app.get("/who")
    async def who(who: Who):
        return who.tenant

    def get(path="/who", key=None, **headers):
        async def ask():
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
                return await http.get(f"http://127.0.0.1:8642{path}", headers=headers)

        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        answer = asyncio.run(ask())
        return answer.json() if answer.is_success else answer.status_code

    return app, keyring, get


def test_the_door_closes_with_the_first_key_and_never_opens_again(tmp_path):
    (_, _, get), file = door(tmp_path), KeyFile(tmp_path)
    assert get() == "default"
    id, key = file.create("ada")
    assert (get(), get(key=key)) == (401, "ada")
    whole = file.path.read_bytes()
    file.path.write_bytes(whole[:50])
    assert (get(), get(key=key)) == (401, 503)
    file.path.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n"))
    assert get(key=key) == "ada"
    file.revoke(id)
    assert (get(), get(key=key)) == (401, 401)
    file.path.unlink()
    assert get() == 401


def test_the_first_key_holds_at_once_where_the_keys_are_a_copy_that_lags(tmp_path):
    class Copy(KeyFile):
        seen = None

        def stamp(self):
            return self.seen

        async def catch_up(self):
            self.seen = super().stamp()

    _, _, get = door(tmp_path, Copy)
    _, key = KeyFile(tmp_path).create("ada")
    assert (get(key=key), get()) == ("ada", 401)


def test_what_a_request_starts_as_its_key_is_revoked_is_ended_too(tmp_path):
    (app, keyring, get), started = door(tmp_path), []
    id, key = KeyFile(tmp_path).create("ada")
    keyring.on_revoked.append(lambda id: started.clear())

    @app.get("/start")
    async def start():
        KeyFile(tmp_path).revoke(id)
        keyring.refresh()
        started.append("a detached run")
        return "started"

    assert get("/start", key) == "started" and not started


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is damaged"),
        ('{"format": 1, "keys": [{"id": "a"}]}', "is damaged"),
        (SAMPLE.read_text().replace('"ada"', '"../ada"'), "is damaged"),
        ('{"format": 3, "keys": []}', "Upgrade Tartlet"),
    ],
    ids=["empty", "fields", "tenant", "newer"],
)
def test_a_key_file_that_cannot_be_read_is_neither_served_nor_replaced(
    tmp_path, binds, text, words
):
    (tmp_path / "keys.json").write_text(text)
    for start in (["serve", "--port", 0], ["keys", "create", "ada"]):
        status, _, error = command(*start, "--data-dir", tmp_path)
        assert status == 1 and words in error and "keys.json" in error
    assert (tmp_path / "keys.json").read_text() == text and not binds


@pytest.fixture
def binds(monkeypatch):
    """The hosts that a daemon in this process would have listened on."""

    def bind(self, address):
        tried.append(address[0])
        self.close()
        raise OSError(errno.EADDRNOTAVAIL, "not in a test")

    tried = []
    monkeypatch.setattr(socket.socket, "bind", bind)
    monkeypatch.setattr(logs, "start", lambda level: None)
    return tried


def test_listening_beyond_loopback_needs_keys_or_the_flag(tmp_path, binds):
    def start(host, *words):
        return command("serve", "--host", host, "--port", 0, "--data-dir", tmp_path, *words)

    for host in ("0.0.0.0", "0", "::"):
        status, _, error = start(host)
        assert status == 2 and "tartlet keys create" in error and "--allow-keyless" in error
    assert not binds
    start("127.0.0.1")
    start("0.0.0.0", "--allow-keyless")
    KeyFile(tmp_path).create("ada")
    start("0.0.0.0")
    assert binds == ["127.0.0.1", "0.0.0.0", "0.0.0.0"]


@pytest.mark.parametrize(
    ("headers", "answer"),
    [
        ({"Host": "localhost:8642", "Origin": "http://localhost:8642"}, "default"),
        ({"Host": "[::1]:8642", "Sec-Fetch-Site": "same-origin"}, "default"),
        ({"Host": "LLM.example", "Origin": "https://llm.example"}, "default"),
        ({"Origin": "https://llm.example"}, "default"),
        ({"Host": "other.example:8642", "Origin": "http://other.example:8642"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
    ],
    ids=str,
)
def test_without_keys_only_the_daemons_own_page_is_answered(tmp_path, headers, answer):
    _, _, get = door(tmp_path, allow_host=("llm.example",))
    assert get(**headers) == answer


def test_a_foreign_page_may_link_to_a_daemon_without_keys_but_starts_no_run(client):
    before, order = runs(client).keys(), {"inferlet": "completion", "args": {"prompt": "a"}}
    for headers in ({"Origin": "https://other.example"}, {"Host": "other.example"}):
        answer = client._http.post("/v1/runs", json=order, headers=headers)
        assert (answer.status_code, answer.json()["error"]["kind"]) == (403, "denied")
    assert "--allow-host" in answer.text and runs(client).keys() == before
    assert client._http.get("/", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 200


def test_a_private_daemon_takes_its_own_key_alone_and_is_the_default_tenant(team, tmp_path):
    settings = load_settings({"model": [], "data_dir": team.folder})
    with private_daemon(settings) as own:
        own.upload(program(tmp_path, "pass"), "private")
        for key in ("", SAMPLE_KEY):
            with Client(own.url, key) as other, rejected("denied", "API key"):
                other.status()
    with rejected("denied"):
        team.client(own.api_key).status()
    assert team.member("default").client.run("private") is None


def test_uploads_are_a_tenants_own(ada, bob):
    async def spawn_it():
        with refused("not-found"):
            await spawn("plans")

    ref = ada.client.upload(program(ada.folder, "return 'of ada'"), "plans")
    assert ada.client.run("plans") == "of ada" and "plans" not in names(bob.client, "inferlets")
    for name in ("plans", ref, ref.removeprefix("plans")):
        for method, *more in (["GET"], ["GET", "source"], ["DELETE"]):
            with rejected("not-found"):
                bob.client._ask(method, "inferlets", name, *more)
        with rejected("not-found"):
            bob.client.run(name)
    with pytest.raises(TartletError) as mistyped:
        bob.client.run("plan")
    assert "plans" not in str(mistyped.value)
    bob(spawn_it)
    for name in ("plans", "completion"):
        bob.client.upload(program(bob.folder, "return 'of bob'"), name)
        assert bob.client.run(name) == "of bob"
        assert ada.client.run("completion", prompt="a", max_tokens=1) != "of bob"
        bob.client._ask("DELETE", "inferlets", name)
    assert ada.client.run("plans") == "of ada"


def test_an_unnamed_program_is_a_tenants_own(ada, bob):
    ref = ada.client._ref(program(ada.folder, "return 'unnamed'"))
    for more in ([], ["source"]):
        with rejected("not-found"):
            bob.client._ask("GET", "inferlets", ref, *more)
    with rejected("not-found"):
        bob.client.run(ref)
    assert ada.client.run(ref) == "unnamed"


def test_runs_with_their_events_and_input_are_a_tenants_own(ada, bob):
    def assert_hidden():
        assert run.id in runs(ada.client) and run.id not in runs(bob.client)
        for method, *more in [
            ["GET"],
            ["GET", "events"],
            ["POST", "input"],
            ["DELETE", "input"],
            ["POST", "detach"],
            ["DELETE"],
        ]:
            with rejected("not-found", "there is no run"):
                bob.client._ask(method, "runs", run.id, *more, content='"from bob"')

    run = waiting(ada)
    assert_hidden()
    run.send("from ada")
    assert run.result() == "from ada" and not runs(ada.client)[run.id]["detached"]
    assert_hidden()


def test_topics_are_a_tenants_own(ada, bob):
    async def listen():
        with subscribe("news") as news:
            emit(await publish("other", 1))
            return await news.receive()

    async def tell(text):
        return await publish("news", text)

    hers, his = ada.launch(listen), bob.launch(listen)
    next(iter(hers)), next(iter(his))
    assert (bob(tell, text="of bob"), ada(tell, text="of ada")) == (1, 1)
    assert (hers.result(), his.result()) == ("of ada", "of bob")


def test_the_store_is_a_tenants_own_also_for_children(ada, bob):
    async def write():
        await store.set("plan", "of ada")

    async def meddle():
        assert (await store.keys(), await store.get("plan")) == ([], None)
        assert not await store.compare_and_set("plan", "of ada", "x")
        assert not await store.delete("plan")
        await store.set("plan", "of bob")

    async def read():
        source = "from tartlet_sdk import store\nasync def main(): return await store.get('plan')"
        return await (await spawn(Inferlet(source=source, rights=["store"]))).result()

    ada(write), bob(meddle)
    assert (ada(read), bob(read)) == ("of ada", "of bob")


def test_snapshots_are_a_tenants_own(team, ada, bob):
    async def save(token):
        with refused("not-found"):
            await Context.load("notes")
        await Context().append([token] * 20).save("notes")

    async def load():
        return (await Context.load("notes")).tokens[0]

    ada(save, token=10)
    assert (names(ada.client, "snapshots"), names(bob.client, "snapshots")) == (["notes"], [])
    for method in ("GET", "DELETE"):
        for name in ("notes", "../ada/notes"):
            with rejected("not-found"):
                bob.client._ask(method, "snapshots", name)
    bob(save, token=11)
    assert (ada(load), bob(load)) == (10, 11)
    his = (team.folder / "snapshots/bob/notes.safetensors").read_bytes()
    bob.client._ask("PUT", "snapshots", "notes", content=his)
    bob.client._ask("DELETE", "snapshots", "notes")
    assert ada(load) == 10


def test_shared_pages_are_a_tenants_own(ada, bob):
    async def share(token):
        with refused("not-found"):
            await Context.take("story")
        Context.unshare("story")
        await Context().append([token] * 20).share("story")

    async def take():
        context = await Context.take("story")
        Context.unshare("story")
        return context.tokens[0]

    ada(share, token=12), bob(share, token=13)
    assert (bob(take), ada(take)) == (13, 12)


def test_the_prefix_cache_is_a_tenants_own(ada, bob):
    async def read():
        return (await Context().append(range(50, 120)).generate(1)).cached_tokens

    assert [guests(read) for guests in (ada, bob, ada, bob)] == [0, 0, 64, 64]


def test_techniques_are_a_tenants_own(team, ada, bob, llama):
    ref = ada.client.upload(program(ada.folder, "return 'of ada'", "messages"), "trick")
    hers, his = (
        openai.OpenAI(base_url=f"{team.url}/v1", api_key=guests.client.api_key)
        for guests in (ada, bob)
    )
    assert f"trick@{llama}" in [model.id for model in hers.models.list()]
    assert not [model for model in his.models.list() if model.id.startswith("trick")]
    for name in ("trick", ref):
        order = {"model": f"{name}@{llama.name}", "messages": [{"role": "user", "content": "a"}]}
        assert hers.chat.completions.create(**order).choices[0].message.content == "of ada"
        with pytest.raises(openai.NotFoundError):
            his.chat.completions.create(**order)
        with pytest.raises(openai.NotFoundError):
            his.models.retrieve(order["model"])


def test_quotas_of_space_bind_only_their_tenant(team):
    async def fill():
        async def hold():
            await Context().append([9] * 100).prefill()

        errors = []
        for work in (store.set("a", 1), Context().append([9]).save("a"), hold()):
            try:
                await work
            except TartletError as error:
                errors.append(f"{error.kind}: {error}")
        return errors

    async def shout():
        for _ in range(3):
            emit("x" * 500_000)
        await receive()

    small, roomy = team.member("small"), team.member("roomy")
    flags = "--store-space", "--snapshot-space", "--guest-tokens"
    for error, word in zip(small(fill), flags, strict=True):
        assert error.startswith("limit-exceeded") and word in error
    assert roomy(fill) == []
    with rejected("limit-exceeded", "--upload-space"):
        small.client.upload(program(small.folder, "pass"))
    file = (team.folder / "snapshots/roomy/a.safetensors").read_bytes()
    with rejected("limit-exceeded", "--snapshot-space"):
        small.client._ask("PUT", "snapshots", "a", content=file)
    unbound = roomy.launch(shout)
    with rejected("limit-exceeded", "--buffer-space"):
        small(shout)
    unbound.close_input()
    assert unbound.result() is None


def test_quotas_of_work_bind_only_their_tenant(team, ada):
    async def parent():
        emit("ready")
        with refused("limit-exceeded", "--max-runs"):
            await spawn("completion", prompt="a")

    small, single, hasty = map(team.member, ("small", "single", "hasty"))
    held = [waiting(small)]
    small(parent)
    held += [waiting(small), waiting(single), *(waiting(ada) for _ in range(3))]
    answer = small.client._http.post("/v1/runs", json={"inferlet": "completion"})
    assert answer.status_code == 429 and answer.headers["Retry-After"]
    assert "--max-runs" in answer.text
    with rejected("limit-exceeded", "--max-requests"):
        single.client.status()
    for run in held:
        run.__exit__()
    ada.client._ask("GET", "inferlets", "chat")  # Describing it would time out too.
    with rejected("timeout", "0.01 seconds (--run-timeout)"):
        hasty.client.options(timeout=600).run("chat")
    wait_until(lambda: all(run["ended_at"] for run in runs(small.client).values()))
    assert small.client.run("completion", prompt="a", max_tokens=0) == ""


def test_a_tenants_runs_together_keep_to_its_tokens_and_openai_clients_get_429(team, llama):
    heavy = team.member("heavy")
    held = [waiting(heavy) for _ in range(3)]  # They share their first page.
    with pytest.raises(TartletError, match=r"64 tokens together \(--tenant-tokens") as error:
        heavy.client.run("completion", prompt="the", max_tokens=1)
    assert error.value.kind == "limit-exceeded"
    headers = {"Authorization": f"Bearer {heavy.client.api_key}"}
    body = {"model": str(llama), "prompt": "the", "max_tokens": 1}

    def complete(**more):
        url = f"{team.url}/v1/completions"
        return httpx.post(url, json=body | more, headers=headers, trust_env=False)

    for refusal in complete(), complete(stream=True):
        assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "1")
    for run in held:
        run.cancel()
    assert complete().status_code == 200
    assert complete(prompt=[5] * 65).status_code == 400, "that would never fit"


def test_only_an_operators_key_sees_each_tenants_figures(team, ada, llama):
    made = command("keys", "create", "ops", "--operator", "--data-dir", team.folder)[1].strip()
    assert "OPERATOR" in command("keys", "list", "--data-dir", team.folder)[1]
    held = [waiting(team.member(name)) for name in ("small", "heavy", "watched")]
    tenants = team.client(made).status()["models"][0]["tenants"]
    tokens = {"computed_tokens": 20, "cached_tokens": 0}
    pages = {"pages_in_use": 2, "pages_swapped": 0, "states_in_use": 0, "states_swapped": 0}
    assert tenants["watched"] == {"weight": 1, "waited_seconds": 0} | tokens | pages
    assert tenants["heavy"]["weight"] == 2.5
    assert tenants["small"]["weight"] == pytest.approx(2 ** ((10 - 128) / 16))
    assert "watched" in command("status", "--server", team.url, "--api-key", made)[1]

    def metrics(key):
        headers = {"Authorization": f"Bearer {key}"}
        return httpx.get(f"{team.url}/metrics", headers=headers, trust_env=False).text

    assert f'_pages{{model="{llama}",state="in_use",tenant="watched"}} 2' in metrics(made)
    manual = (TESTS.parent / "docs/operations.md").read_text()
    assert all(f"`{x}`" in manual for x in re.findall(r"TYPE tartlet_(tenant_\w+)", metrics(made)))
    assert "watched" not in metrics(SAMPLE_KEY) + json.dumps(ada.client.status())
    for run in held:
        run.cancel()


def test_the_keys_of_format_2_say_who_is_an_operator(tmp_path):
    shutil.copy(TESTS / "data/keys-2.json", tmp_path / "keys.json")
    found = {key.tenant: key.operator for key in KeyFile(tmp_path).read()}
    assert found == {"ada": False, "bob": False, "ops": True}


def test_the_config_gives_each_tenant_its_quotas_and_warns_of_one_without_a_key(team):
    settings = load_settings({"max_runs": 9}, team.folder / "team.toml")
    assert [settings.of(tenant).max_runs for tenant in ("small", "hasty", "ada")] == [2, 9, 9]
    assert [settings.of(tenant).max_priority for tenant in ("small", "ada")] == [10, 255]
    warnings = team.events("a tenant of the config has no key")
    assert [warning["tenant"] for warning in warnings] == ["mistyped"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("kv_token = 64", "Did you mean kv_tokens?"),
        ("[tenant.ada]", "Did you mean tenants?"),
        ("[tenants.ada]\nmax_run = 1", "Did you mean max_runs?"),
        ("[tenants.ada]\nport = 1", "goes above the first table"),
        ("[tenants.ada]\nmax_runs = -1", "tenants.ada.max_runs in"),
        ("[tenants.ada]\nweight = 0", "from 0.001 to 1000"),
        ("weight = 2", "goes in a tenant's table"),
        ("[tenants]\nmax_runs = 1", "a table for each tenant"),
    ],
)
def test_a_mistake_in_the_config_is_named(tmp_path, binds, text, words):
    (config := tmp_path / "team.toml").write_text(text)
    status, _, error = command("serve", "--port", 0, "--config", config)
    assert not binds
    assert status == 2 and words in error and str(config) in error


def test_the_manual_names_every_quota():
    manual = (TESTS.parent / "docs/limits.md").read_text()
    assert sorted(re.findall(r"`(--[\w-]+)` \(quota\)", manual)) == sorted(map(flag, QUOTAS))


def test_guest_text_stays_text_in_ps_and_in_the_log(team):
    client = team.member("erin").client
    source = f"{NASTY!r}\nasync def main(text):\n    print(text)\n    raise ValueError(text)"
    ref = client._ask("POST", "inferlets", content=source, params={"filename": NASTY})["ref"]
    run = client.launch(ref, text=f"{NASTY} {client.api_key} {'x' * 9000}")
    with pytest.raises(TartletError):
        run.result()
    httpx.get(f"{team.url}/a%0A%1B[2J", headers={"Authorization": "Bearer x"}, trust_env=False)

    _, table, _ = command("ps", "--all", "--server", team.url, "--api-key", client.api_key)
    _, row = table.splitlines()
    assert row.isprintable() and row.startswith(run.id) and r"\x1b[2J" in row
    assert re.fullmatch("[ -~\n]*", team.log()) and client.api_key not in team.log()
    (start,), (end,) = (team.events(f"run {step}", run=run.id) for step in ("started", "ended"))
    assert (start["tenant"], start["inferlet"]) == ("erin", NASTY)
    assert start["key"] == client.api_key.split("_")[1] and end["usage"] == run.usage
    assert NASTY in end["message"] and len(end["message"]) < 600
    assert team.events("request refused", path="/a\n\x1b[2J") and not team.events("forged")
