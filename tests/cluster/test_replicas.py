"""Two real replicas on a local Ray. The tests at the end change the cluster, and so come last."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import httpx
import psutil
import pytest
import yaml
from fastapi import Request
from prometheus_client.parser import text_string_to_metric_families

import tartlet
import tiny
from openai_api import test_openai_completions, test_openai_refusals
from openai_api.conftest import connect  # noqa: F401
from product import test_http, test_packages
from stack import ROOT, Guests, all_ended, cli, serve, wait_until
from tartlet import TartletError
from tartlet.cluster.membership import SECRET_HEADER
from tartlet.cluster.overview import passed_on
from tartlet.cluster.owner import Peer
from tartlet.cluster.replica import Replica
from tartlet.daemon.auth.keyring import Caller, Keyring
from tartlet_sdk import Context, emit, publish, receive, store, subscribe
from training import TOKENS, expected, scores, trained

# Replicas are daemons, so a few of their tests suffice for what passes through the front.
http = test_http.http
test_answers = test_openai_completions.test_a_completion_is_that_of_transformers_whole_and_streamed
test_refusals = test_openai_refusals.test_a_body_that_is_not_good_json_gets_the_same_shape
test_uploads = test_http.test_an_exact_version_runs_after_a_newer_upload
test_bundles = test_packages.test_children_and_map_get_the_files
test_status = test_http.test_status_health_and_the_openapi_page
test_a_client_that_goes_away = test_http.test_a_run_ends_when_its_client_goes_away
test_a_client_that_comes_back = test_http.test_attaching_at_the_cursor_loses_and_repeats_nothing


@pytest.fixture(scope="module")
def cluster(own_settings, llama, thinker, tmp_path_factory):
    data = tmp_path_factory.mktemp("cluster")
    words = [word for model in (llama, thinker) for word in ("--model", model)]
    words += ["--dtype", "float32", "--step-tokens", 48, "--data-dir", data, "--replicas", 2]
    with serve(*words, "--log-level", "warning", "--drain-timeout", 300) as (url, process):
        yield url, psutil.Process(process.pid), data
        family = psutil.Process(process.pid).children(recursive=True)
    wait_until(lambda: all_ended(family))


@pytest.fixture(scope="module")
def daemon(cluster):
    with tartlet.Client(cluster[0]) as client:
        yield client


@pytest.fixture
def shared_api(connect, daemon):  # noqa: F811
    with connect(daemon) as theirs:
        yield theirs


@pytest.fixture
def api(shared_api, client):
    return shared_api


def replicas(client):
    return {worker["replica"]: worker["pid"] for worker in client.status()["workers"]}


def tag(run):
    return run.id[:8]


@pytest.fixture
def each(guest):
    return for_each_replica(guest)


def for_each_replica(guest):
    """Guests that go there."""

    async def nothing(): ...

    found = {}
    for number in range(64):
        there = guest.with_options(session=f"{os.getpid()} é {number}")
        (run := there.launch(nothing)).result()
        if len(found := found | {tag(run): there}) == 2:
            return list(found.values())
    raise AssertionError("all sessions go to one replica")


def actor(cluster, name):
    everyone = cluster[1].children(recursive=True)
    (found,) = [p for p in everyone if f"tartlet:{name}" in " ".join(p.cmdline()[:1])]
    return found


async def wait():
    emit("waiting")
    return await receive()


def test_one_address_reaches_and_shows_the_runs_of_all_replicas(each, client):
    first, second = runs = [there.launch(wait) for there in each]
    assert {tag(run) for run in runs} == set(replicas(client))
    assert len(client.status()["models"]) == 4
    shown = json.loads(cli("ps", "--json", "--server", client.url).stdout)
    assert [run["id"] for run in shown] == [first.id, second.id]
    text = httpx.get(f"{client.url}/metrics", trust_env=False).text
    (family,) = (f for f in text_string_to_metric_families(text) if "running_runs" in f.name)
    assert {s.labels["replica"]: s.value for s in family.samples} == {tag(run): 1 for run in runs}
    first.send("hello")
    second.cancel()
    assert client.attach(first.id).result() == "hello"
    with pytest.raises(TartletError, match="killed"):
        second.result()


def test_a_session_and_a_long_prefix_go_where_their_kv_is_unless_that_is_overloaded(each, client):
    def cached(prompt):
        (run := client.launch("completion", prompt=prompt, max_tokens=1)).result()
        return run.usage["cached_tokens"]

    for number in range(8):
        prompt = f"{number} " + "the quick brown fox " * 15
        assert cached(prompt) == 0 and cached(prompt + "jumps over") >= 64
    runs = [each[0].launch(wait) for _ in range(12)]
    assert len({tag(run) for run in runs[:3]}) == 1 and len({tag(run) for run in runs}) == 2
    for run in runs:
        run.cancel()


async def listen():
    with subscribe("news") as news:
        emit("listening")
        return [await news.receive() for _ in range(3)]


async def tell():
    import asyncio

    return await asyncio.gather(*(publish("news", number) for number in range(3)))


async def count(times: int = 20):
    for _ in range(times):
        while not await store.compare_and_set("count", n := await store.get("count"), (n or 0) + 1):
            pass
    return await store.get("count")


async def converse(load: bool):
    context = await Context.load("talk") if load else Context().user("hello")
    if not load:
        await context.generate(8)
        await context.save("talk")
    return (await context.user("go on").generate(8)).tokens


def test_a_response_is_followed_where_its_kv_is(api, llama):
    request = {"model": llama.name, "max_output_tokens": 1}
    for number in range(8):
        first = api.responses.create(**request, input=str(number) * 80)
        second = api.responses.create(**request, input="so", previous_response_id=first.id)
        assert second.usage.input_tokens_details.cached_tokens >= 80
        assert api.responses.retrieve(first.id) == first


def test_topics_the_store_and_snapshots_are_the_same_at_every_replica(each, client):
    here, there = each
    listeners = [guests.launch(listen) for guests in each]
    assert [next(iter(run)) for run in listeners] == ["listening"] * 2
    assert here(tell) == [2, 2, 2] and [run.result() for run in listeners] == [[0, 1, 2]] * 2
    assert max(run.result() for run in [here.launch(count), there.launch(count)]) == 40

    usual, computed = here(converse, load=False), here.usage["computed_tokens"]
    assert there(converse, load=True) == usual and there.usage["computed_tokens"] < computed
    url = f"{client.url}/v1/snapshots/talk"
    file = httpx.get(url, trust_env=False).content
    assert httpx.put(url, content=file[:-1], trust_env=False).json()["error"]["kind"] == "damaged"
    httpx.delete(url, trust_env=False).raise_for_status()
    httpx.put(url, content=file, trust_env=False).raise_for_status()
    assert here(converse, load=True) == usual


def test_an_adapter_reaches_every_replica(each, client, llama, tmp_path):
    ref = client.upload_adapter("shared", adapted := tiny.make_adapter(llama, tmp_path / "a"))
    for guest in each:
        assert guest(scores, tokens=TOKENS, adapter="shared") == [expected(adapted), ref, [0]]
    client.remove_adapter("shared")


def test_the_owner_of_the_data_comes_back_with_all_of_it(each, client, cluster, tmp_path):
    (tmp_path / "kept.py").write_text("async def main(): return 'kept'")
    client.upload(tmp_path / "kept.py")
    counted, usual = each[0](count, times=1), each[0](converse, load=False)
    next(iter(listener := each[0].launch(listen)))
    (owner := actor(cluster, "Owner")).kill()
    wait_until(lambda: all_ended([owner]))
    assert client.run("kept") == "kept" and each[1](count, times=1) == counted + 1
    assert each[1](converse, load=True) == usual
    assert each[1](tell) == [1, 1, 1] and listener.result() == [0, 1, 2]


def test_a_replica_that_dies_fails_its_runs_alone_and_is_replaced(each, client):
    async def stream():
        async for step in Context().append([1]).stream(600, ignore_eos=True):
            emit(step.token)
            if await receive():
                return "done"

    doomed, spared = runs = [there.launch(stream) for there in each]
    assert all(next(iter(run)) is not None for run in runs)
    replica = psutil.Process(replicas(client)[tag(doomed)]).parent()
    family = replica.children(recursive=True)
    replica.send_signal(signal.SIGKILL)
    with pytest.raises(TartletError, match="replica that had this request has died"):
        doomed.result()
    spared.send(True)
    assert spared.result() == "done"
    assert each[0].client.run("completion", prompt="the", max_tokens=2, ignore_eos=True)
    with pytest.raises(TartletError, match="no run"):
        client.attach(doomed.id)
    wait_until(lambda: all_ended(family))
    wait_until(lambda: [m["state"] for m in client.status()["models"]] == ["ready"] * 4, 180)


def test_a_replica_that_has_not_heard_of_the_first_key_learns_of_it_from_the_front():
    async def app(*_):
        required.append(replica._keyring.required)

    required = []
    replica = SimpleNamespace(_own=Peer("", "", "s"), _keyring=Keyring(None), _app=app)
    replica._arrived, replica._leases = set(), {}
    for caller in Caller(), Caller("ada", "its id"):
        at_front = {"type": "http", "raw_path": b"/", "query_string": b"", "caller": caller}
        _, headers = passed_on(Request(at_front | {"headers": []}))
        sent = [(k.encode(), v.encode()) for k, v in (headers | {SECRET_HEADER: "s"}).items()]
        asyncio.run(Replica._answer(replica, {"type": "http", "headers": sent}, None, None))
    assert required == [False, True]


def test_keys_hold_for_the_whole_cluster(cluster, daemon):
    url, _, data = cluster
    keys = [cli("keys", "create", name, "--data-dir", data).stdout.strip() for name in "ab"]
    with tartlet.Client(url, keys[0]) as ours, tartlet.Client(url, keys[1]) as theirs:
        run = ours.launch("chat")
        assert httpx.get(f"{url}/v1/models", headers={"x-api-key": keys[1]}).is_success
        with pytest.raises(TartletError, match="no run"):
            theirs.attach(run.id)
        with pytest.raises(TartletError, match="needs an API key"):
            daemon.status()
        cli("keys", "revoke", keys[0], "--data-dir", data)
        with pytest.raises(TartletError, match="revoked"):
            run.result()


@pytest.fixture(scope="module")
def operator(cluster):
    """From its first key on, the cluster needs one. So these tests come last."""
    url, _, data = cluster
    key = cli("keys", "create", "c", "--operator", "--data-dir", data).stdout.strip()
    with tartlet.Client(url, key) as client:
        yield client


def test_new_weights_are_at_every_replica_when_the_call_returns(operator, llama, thinker, tmp_path):
    each = for_each_replica(Guests(operator, tmp_path))
    assert operator.update_weights((model := trained(llama)).state_dict()) == 1
    served = [found for found in operator.status()["models"] if found["name"] == str(llama)]
    assert [found["weights_version"] for found in served] == [1, 1]
    for guest in each:
        assert guest(scores, tokens=TOKENS) == [expected(model), None, [1]]

    assert operator.update_weights((second := trained(thinker)).state_dict(), str(thinker)) == 1
    assert [found["weights_version"] for found in operator.status()["models"]] == [1] * 4
    for guest in each:
        assert guest.on(thinker)(scores, tokens=TOKENS) == [expected(second), None, [1]]


def test_the_shipped_config_scales_down_and_the_old_replicas_drain_first(
    operator, cluster, llama, tmp_path
):
    each = for_each_replica(guest := Guests(operator, tmp_path))
    before = guest(scores, tokens=TOKENS)
    (raylet,) = [p for p in cluster[1].children() if p.name() == "raylet"]
    (address,) = [w.split("=")[1] for w in raylet.cmdline() if w.startswith("--gcs-address=")]
    env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
    joined = cli("serve", "--ray-address", address, "--port", 0, "--model", llama, env=env)
    assert "serves 'tartlet' already" in joined.stderr

    config = yaml.safe_load((ROOT / "deploy/serve.yaml").read_text())
    (application,) = config["applications"]
    application["args"] |= {"model": str(llama), "device": "cpu", "data_dir": str(cluster[2])}
    application["args"]["dtype"] = "float32"
    runs = [there.launch(wait) for there in each]
    # What `serve deploy` has the dashboard do.
    script = """if True:
        import json, sys, ray
        from ray.serve.context import _get_global_client
        from ray.serve.schema import ServeDeploySchema
        ray.init(sys.argv[1])
        _get_global_client().deploy_apps(ServeDeploySchema(**json.loads(sys.argv[2])))
    """
    command = [sys.executable, "-c", script, address, json.dumps(config)]
    subprocess.run(command, env=os.environ | env, check=True)

    def is_retired(guests, old):
        with guests.client.launch("chat") as probe:
            return tag(probe) != tag(old)

    while runs:
        retired = wait_until(lambda: [p for p in zip(each, runs) if is_retired(*p)], 180)  # noqa: B905
        for guests, run in retired:
            run.send("drained")
            assert run.result() == "drained"
            each.remove(guests), runs.remove(run)
    wait_until(lambda: [m["state"] for m in operator.status()["models"]] == ["ready"], 180)
    assert guest(scores, tokens=TOKENS) == [pytest.approx(before[0], abs=1e-3), *before[1:]]
