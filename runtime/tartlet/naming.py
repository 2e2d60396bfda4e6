"""What the names that users give refer to."""

import re
from pathlib import Path

from tartlet.config import Settings, check_tenant
from tartlet.errors import TartletError, invalid
from tartlet_backend.protocol.snapshot import SUFFIX

KV_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}"  # Of a snapshot, a share or an adapter.
API_KEY = re.compile(r"tartlet_([0-9a-f]{8})_[0-9a-f]+")  # The group is the key's id.


def check_kv_name(name: str) -> str:
    if not re.fullmatch(KV_NAME, name):
        raise invalid(
            f"{name[:140]!r} can't be a name. Use up to 128 letters, digits, '_', '-' and '.', "
            "starting with a letter or digit."
        )
    return name


def snapshot_folder(settings: Settings, tenant: str) -> Path:
    return settings.data_path / "snapshots" / check_tenant(tenant)


def snapshot_path(settings: Settings, tenant: str, name: str) -> Path:
    return snapshot_folder(settings, tenant) / (check_kv_name(name) + SUFFIX)


def find_model(name: str | None, served: list[str]) -> str:
    """None is the first. The last part of a name will do, if only one model has it."""
    matches = served[:1] if name is None else [model for model in served if model == name]
    matches = matches or [model for model in served if model.rstrip("/").split("/")[-1] == name]
    if len(matches) != 1:
        listed = ", ".join(served) or "none"
        raise TartletError("not-found", f"no model is served as {name!r}. Served: {listed}.")
    return matches[0]
