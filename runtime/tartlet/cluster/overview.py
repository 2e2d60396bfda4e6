"""The routes whose answers cover all replicas."""

import json
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families

from tartlet.cluster.membership import Membership
from tartlet.cluster.replica import KEYED_HEADER
from tartlet.config import Settings
from tartlet.daemon.api.app import health_answer
from tartlet.daemon.api.authentication import Who
from tartlet.daemon.api.http import answer
from tartlet.daemon.api.metrics import exposition

# No other header passes, so a client can't speak as the cluster does.
PASSED = (
    "x-api-key",
    "authorization",
    "content-type",
    "host",
    "last-event-id",
    "origin",
    "sec-fetch-site",
)
HEALTH_SECONDS = 2


def passed_on(request: Request) -> tuple[str, dict[str, str]]:
    """Its path with the query, and its headers, for a replica."""
    target = request.scope["raw_path"].partition(b"?")[0]
    if query := request.scope["query_string"]:
        target += b"?" + query
    headers = {name: value for name, value in request.headers.items() if name in PASSED}
    if (caller := request.scope.get("caller")) and caller.key:
        headers[KEYED_HEADER] = "1"
    return target.decode("latin-1"), headers


def add_overview_routes(app: FastAPI, members: Membership, settings: Settings) -> None:
    """The replicas read the parameters. They are declared here to refuse bad ones."""

    async def ask_all(request: Request, seconds: float = settings.hang_timeout) -> dict[str, bytes]:
        return await members.ask_all("GET", *passed_on(request), None, seconds)

    @app.get("/health")
    async def health(request: Request) -> Response:
        return health_answer(bool(await ask_all(request, HEALTH_SECONDS)))

    @app.get("/v1/runs")
    async def list_runs(request: Request, all: bool = False) -> Response:
        runs = _joined(await ask_all(request), "runs")
        return answer({"runs": sorted(runs, key=lambda run: run["started_at"])})

    @app.get("/v1/status")
    async def status(who: Who, request: Request, check: bool = False) -> Response:
        answers = await ask_all(request)
        parts = {name: _joined(answers, name) for name in ("models", "workers")}
        draining = bool(answers) and all(json.loads(x)["draining"] for x in answers.values())
        about = {"version": version("tartlet"), "tenant": who.tenant, "draining": draining}
        return answer(about | parts)

    @app.get("/metrics")
    async def figures(request: Request) -> Response:
        families: dict[str, Metric] = {}
        for tag, text in (await ask_all(request)).items():
            for family in text_string_to_metric_families(text.decode()):
                samples = family.samples
                family.samples = []
                families.setdefault(family.name, family).samples += [
                    sample._replace(labels=sample.labels | {"replica": tag}) for sample in samples
                ]
        return exposition(families.values())


def _joined(answers: dict[str, bytes], name: str) -> list[dict[str, Any]]:
    return [
        entry | {"replica": tag}
        for tag, body in sorted(answers.items())
        for entry in json.loads(body)[name]
    ]
