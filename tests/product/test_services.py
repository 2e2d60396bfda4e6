"""The daemon's store, topics and list of hosts, without guests."""

import asyncio
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import httpx
import pytest

from stack import TESTS
from tartlet import TartletError
from tartlet.config import Settings, load_settings
from tartlet.daemon.services.fetch import Fetcher, is_allowed
from tartlet.daemon.services.topics import Topics
from tartlet.daemon.storage.store import Store
from web import Web


def with_store(folder, work, **settings):
    async def main():
        store = Store(Settings(data_dir=str(folder), **settings))
        try:
            return await work(store)
        finally:
            await store.close()

    return asyncio.run(main())


def test_an_acknowledged_write_survives_sigkill(tmp_path):
    code = f"""
import asyncio, os
from tartlet.config import Settings
from tartlet.daemon.storage.store import Store
async def main():
    await Store(Settings(data_dir={str(tmp_path)!r})).set("a", "k", "[1]")
    os.kill(os.getpid(), 9)
asyncio.run(main())
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    assert with_store(tmp_path, lambda store: store.get("a", "k")) == "[1]"


def test_a_store_of_format_1_opens_with_its_values_and_its_sizes(tmp_path):
    async def work(store):
        assert await store.keys("default", "", "") == ["count", "notes/é"]
        assert await store.get("default", "notes/é") == '{"text": "kept"}'
        assert await store.compare_and_set("default", "count", "41", "42")
        with pytest.raises(TartletError, match="would hold 160 bytes"):
            await store.set("default", "count", "420")

    shutil.copy(TESTS / "data/store-1.sqlite", tmp_path / "store.sqlite")
    with_store(tmp_path, work, store_space=0)


@pytest.mark.parametrize("version", [1, 2])
def test_an_escape_counts_as_its_letter_also_in_a_value_from_format_1(tmp_path, version):
    async def work(store):
        assert await store.get("default", "notes/é") == '"\\u0436"'
        with pytest.raises(TartletError, match=f"would hold {64 + 5 + 3 + 64 + 8 + 4} bytes"):
            await store.set("default", "count", "420")

    shutil.copy(TESTS / f"data/store-{version}.sqlite", path := tmp_path / "store.sqlite")
    if version == 1:
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE entries SET value = ? WHERE value != '41'", ['"\\u0436"'])
    with_store(tmp_path, work, store_space=0)


def test_a_later_format_and_a_damaged_file_are_refused_and_left_alone(tmp_path):
    path = tmp_path / "store.sqlite"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 3")
    for content, words in ((path.read_bytes(), "has format 3"), (b"garbage" * 99, "is damaged")):
        path.write_bytes(content)
        with pytest.raises(TartletError, match=words) as error:
            with_store(tmp_path, lambda store: store.set("a", "k", "1"))
        assert error.value.kind == "damaged" and path.read_bytes() == content


def test_each_tenant_has_its_own_keys_and_its_own_quota(tmp_path):
    async def work(store):
        await store.set("a", "k", big := f'"{"x" * 700_000}"')
        assert (await store.get("b", "k"), await store.keys("b", "", "")) == ("null", [])
        assert not await store.delete("b", "k")
        assert await store.compare_and_set("b", "k", "null", big.upper())
        assert await store.get("a", "k") == big
        with pytest.raises(TartletError, match="--store-space"):
            await store.set("a", "more", big)

    with_store(tmp_path, work, store_space=1)


def test_two_daemons_on_one_store_lose_no_update(tmp_path):
    async def count(store):
        for _ in range(15):
            while True:
                old = await store.get("a", "n")
                if await store.compare_and_set("a", "n", old, str(int(old.strip("nul") or 0) + 1)):
                    break

    async def work(store):
        other = Store(Settings(data_dir=str(tmp_path)))
        await asyncio.gather(count(store), count(other))
        await other.close()
        return await store.get("a", "n")

    assert with_store(tmp_path, work) == "30"


def test_each_tenant_has_its_own_topics():
    topics, heard = Topics(), []
    topics.subscribe("a", "news", lambda message: not heard.append(message))
    counts = [asyncio.run(topics.publish(t, "news", text)) for t, text in ("b1", "a2")]
    assert counts == [0, 1]
    assert heard == ["2"]


def test_no_host_is_allowed_until_the_line_of_the_refusal_is_in_the_config(tmp_path):
    def get(settings):
        return asyncio.run(Fetcher(settings).fetch("GET", f"{web.url}/echo", "{}", "", None))

    with Web() as web:
        with pytest.raises(TartletError) as error:
            get(Settings())
        assert error.value.kind == "denied" and web.seen == []
        (config := tmp_path / "tartlet.toml").write_text(str(error.value).split("config: ")[1])
        assert '"status": 200' in get(load_settings({}, config))


def test_a_guest_cannot_ask_for_more_time_than_the_operator_gives():
    with Web() as web, pytest.raises(TartletError, match=r"0.2 seconds \(--fetch-timeout\)"):
        fetcher = Fetcher(Settings(allow_fetch=(web.place,), fetch_timeout=0.2))
        asyncio.run(fetcher.fetch("GET", f"{web.url}/drip", "{}", "", 60))


@pytest.mark.parametrize(
    ("entry", "url", "allowed"),
    [
        ("Tool.test", "https://TOOL.test/x", True),
        ("tool.test", "http://tool.test:80", True),
        ("tool.test", "http://tool.test:443", False),
        ("tool.test", "http://a.tool.test", False),
        ("tool.test:443", "https://tool.test", True),
        ("tool.test:443", "http://tool.test", False),
        ("*.tool.test", "https://a.b.tool.test", True),
        ("*.tool.test", "https://a.tool.test:81", False),
        ("*.tool.test", "https://tool.test", False),
        ("*.tool.test", "https://atool.test", False),
        ("*.tool.test", "https://a.tool.test.other.test", False),
        ("[2001:db8::1]:81", "http://[2001:DB8::1]:81", True),
    ],
)
def test_what_an_entry_of_the_list_of_hosts_matches(entry, url, allowed):
    assert is_allowed(httpx.URL(url), load_settings({"allow_fetch": entry}).allow_fetch) == allowed


@pytest.mark.parametrize("entry", ["*", "https://tool.test", "tool.test/api", "a*.test", ""])
def test_an_entry_that_could_match_nothing_is_an_error(entry):
    with pytest.raises(TartletError, match="HOST:PORT"):
        load_settings({"allow_fetch": [entry]})
