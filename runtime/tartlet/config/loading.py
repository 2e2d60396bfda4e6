"""Gathers settings from flags, the environment and the config file."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tartlet import files
from tartlet.config.settings import QUOTAS, REPEATABLE, SETTINGS, Settings, flag
from tartlet.config.values import check_tenant, weight
from tartlet.errors import invalid, suggestion


def load_settings(given: Mapping[str, Any], config: str | Path | None = None) -> Settings:
    """What is given wins over the environment, and that over the config file."""
    sources: dict[str, tuple[Any, str]] = {}
    if config := config or os.environ.get("TARTLET_CONFIG"):
        for key, value in _read_config(Path(config).expanduser()).items():
            sources[key.replace("-", "_")] = value, f"{key} in {config}"
    for name in SETTINGS:
        if value := os.environ.get(variable := f"TARTLET_{name.upper()}"):
            sources[name] = value.split(",") if name in REPEATABLE else value, variable
    sources |= {name: (value, flag(name)) for name, value in given.items() if value is not None}
    values: dict[str, Any] = {}
    for name, (value, source) in sources.items():
        if name == "tenants":
            values[name] = _tenants(value, source.removeprefix("--").removeprefix(name))
        elif name in SETTINGS:
            values[name] = _parse(name, value, source)
        else:
            hint = suggestion(name.lower(), [*SETTINGS, "tenants"])
            if name == "weight":
                hint = " It goes in a tenant's table, such as [tenants.ada]."
            raise invalid(f"{source} is not a setting.{hint}")
    if values.get("backend"):
        values.setdefault("model", ())
    return Settings(**values)


def _parse(name: str, value: Any, source: str) -> Any:
    parse = weight if name == "weight" else SETTINGS[name].metadata["parse"]
    try:
        return parse(value)
    except ValueError as expected:
        raise invalid(f"{source} is {value!r}, but must be {expected}.") from None


def _tenants(tables: Any, where: str) -> dict[str, dict[str, Any]]:
    """`where` follows a key in an error."""
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise invalid(
            f"tenants{where} must have a table for each tenant, such as [tenants.ada]. "
            "A quota for all tenants goes above the first table."
        )
    return {
        check_tenant(tenant): dict(
            _quota(key, value, f"tenants.{tenant}.{key}{where}") for key, value in table.items()
        )
        for tenant, table in tables.items()
    }


def _quota(key: str, value: Any, source: str) -> tuple[str, Any]:
    names = [*QUOTAS, "weight"]
    if (name := key.replace("-", "_")) in names:
        return name, _parse(name, value, source)
    known = f" A tenant's table takes {', '.join(names)}."
    if name in SETTINGS:
        raise invalid(f"{source} is the same for all, and goes above the first table.{known}")
    raise invalid(f"{source} is not a quota.{suggestion(name.lower(), names) or known}")


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(files.read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise invalid(f"{path} is not valid TOML: {error}.") from None
