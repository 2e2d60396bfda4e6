"""A data folder whose files are deleted, replaced or many."""

import asyncio
import os
import shutil
import sqlite3
from contextlib import closing

import httpx
import pytest

import tartlet
from stack import TESTS, Guests
from tartlet import TartletError
from tartlet.config import Settings
from tartlet.daemon.storage import shared_database
from tartlet.daemon.storage.store import Store
from tartlet_backend.loading import loader
from tartlet_backend.protocol import snapshot
from tartlet_sdk import store


def keys_on_disk(folder):
    """Of a copy, as a crash at this moment would leave the files."""
    shutil.rmtree(copy := folder.with_name("copy"), ignore_errors=True)
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*-shm"))
    with closing(sqlite3.connect(copy / "store.sqlite")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return {key.decode() for (key,) in database.execute("SELECT key FROM entries")}


@pytest.mark.parametrize("fate", ["log deleted", "replaced", "folder replaced", "overwritten"])
def test_a_write_that_the_store_acknowledges_is_in_the_file_of_its_name(
    tmp_path, fate, monkeypatch
):
    folder, backup = tmp_path / "data", tmp_path / "backup"
    monkeypatch.setattr(shared_database, "IDLE_SECONDS", 0 if fate == "overwritten" else 600)

    async def work():
        old, ours = (Store(Settings(data_dir=str(each))) for each in (backup, folder))
        await old.set("a", "restored", "1")
        await old.close()
        await ours.set("a", "before", "1")
        if fate == "log deleted":
            (folder / "store.sqlite-wal").unlink()
        elif fate == "replaced":
            os.replace(backup / "store.sqlite", folder / "store.sqlite")
        elif fate == "folder replaced":
            shutil.rmtree(folder)
            backup.rename(folder)
        else:
            while (folder / "store.sqlite-wal").exists():
                await ours.check()  # As /health does.
                await asyncio.sleep(0.01)
            shutil.copy(backup / "store.sqlite", folder / "store.sqlite")
            monkeypatch.setattr(shared_database, "IDLE_SECONDS", 600)
        await ours.set("a", "after", "1")
        assert keys_on_disk(folder) == {"before" if fate == "log deleted" else "restored", "after"}
        await ours.close()

    asyncio.run(work())


def test_a_write_during_which_the_file_goes_is_not_acknowledged(tmp_path):
    async def work():
        ours = Store(Settings(data_dir=str(tmp_path)))
        write = ours._write
        ours._write = lambda *given: write(*given) and (tmp_path / "store.sqlite").unlink()
        with pytest.raises(TartletError, match="may not have been kept"):
            await ours.set("a", "k", "1")
        await ours.close()

    asyncio.run(work())


@pytest.mark.parametrize("is_open", [False, True])
def test_an_emptied_store_is_not_begun_anew(tmp_path, monkeypatch, is_open):
    monkeypatch.setattr(shared_database, "IDLE_SECONDS", 0.05)

    async def main():
        await (first := Store(Settings(data_dir=str(tmp_path)))).set("a", "old", "1")
        await first.close()
        second = Store(Settings(data_dir=str(tmp_path)))
        if is_open:
            await second.get("a", "old")
        os.truncate(tmp_path / "store.sqlite", 0)
        for _ in range(2):
            for work in second.check(), second.set("a", "new", "1"):
                with pytest.raises(TartletError, match="Restore it"):
                    await work
            await asyncio.sleep(0.2)
        await second.close()

    asyncio.run(main())


def test_a_daemon_whose_files_are_gone_says_so_until_they_are_back(llama, tmp_path):
    async def main(key: str):
        await store.set(key, 1)
        return await store.keys()

    data = tmp_path / "data"
    (guests := tmp_path / "guest").mkdir()
    with tartlet.local(llama, data_dir=data, keyless=True, kernels="torch") as client:
        guest = Guests(client, guests)

        def health():
            return httpx.head(f"{client.url}/health", trust_env=False).status_code

        assert guest(main, key="a") == ["a"] and health() == 200
        for name in "store.sqlite", "uploads.sqlite":
            shutil.rmtree(backup := tmp_path / "backup", ignore_errors=True)
            backup.mkdir()
            with closing(sqlite3.connect(data / name)) as database:
                database.execute("VACUUM INTO ?", [str(backup / name)])
            (data / name).unlink()
            assert health() == 503
            with pytest.raises(TartletError, match=f"{name} is gone. Restore it, or restart"):
                guest(main, key="b")
                client.upload(TESTS / "guests/mixed.py")
            (data / name).touch()
            assert health() == 503
            os.replace(backup / name, data / name)
            assert health() == 200
        assert guest(main, key="c") == ["a", "b", "c"]


def test_a_folder_without_room_for_the_swap_file_is_named_and_the_model_is_not(tmp_path):
    (blocked := tmp_path / "file").touch()  # Permissions wouldn't stop root.
    with pytest.raises(
        TartletError, match=r"swap file in the data folder, .*file/data: .*--data-dir"
    ):
        loader._free_disk(str(blocked / "data"))


def test_a_save_looks_at_few_of_many_snapshots_but_the_quota_holds(tmp_path, monkeypatch):
    for number in range(1280):
        (tmp_path / f"{number}.safetensors").write_bytes(b"x")
    counts, count = [], snapshot._count
    monkeypatch.setattr(snapshot, "_count", lambda folder: counts.append(1) or count(folder))

    def save(name, size):
        snapshot.check_space(path := tmp_path / f"{name}.safetensors", size, 1380)
        path.write_bytes(bytes(size))

    for number in range(50):
        save(f"new{number}", 2)
    assert len(counts) == 3
    with pytest.raises(TartletError, match="--snapshot-space"):
        save("more", 1)
    save("new0", 2)
    (tmp_path / "0.safetensors").unlink()
    save("more", 1)
