"""A daemon's HTTP application."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Response

from tartlet.config import Settings
from tartlet.daemon.api import dialects, http, metrics, responses
from tartlet.daemon.api.admission import Admission
from tartlet.daemon.api.anthropic.routes import anthropic_routes
from tartlet.daemon.api.authentication import REVOKED, Authentication, Who
from tartlet.daemon.api.http import answer
from tartlet.daemon.api.inferlet_routes import inferlet_routes
from tartlet.daemon.api.openai.responses.routes import response_routes
from tartlet.daemon.api.openai.routes import openai_routes
from tartlet.daemon.api.openai.tokenizing import tokenizer_routes
from tartlet.daemon.api.page_routes import add_page_routes
from tartlet.daemon.api.reference.routes import add_reference_routes
from tartlet.daemon.api.run_routes import run_routes
from tartlet.daemon.api.snapshot_routes import snapshot_routes
from tartlet.daemon.api.training_routes import training_routes
from tartlet.daemon.auth.keyring import Keyring
from tartlet.daemon.core import Daemon

TEXT: responses.Responses = {200: {"content": {"text/plain": {}}}}


def guarded_app(settings: Settings, keyring: Keyring, **options: Any) -> FastAPI:
    """With no route yet."""
    # A redirect would name this process's own address, which a proxy or a cluster's front hides.
    options |= {"docs_url": None, "redoc_url": None, "redirect_slashes": False}
    app = FastAPI(title="Tartlet", version=version("tartlet"), **options)
    http.install(app)
    dialects.install(app)
    # The last one is the outermost.
    app.add_middleware(Admission, settings=settings)
    app.add_middleware(Authentication, settings=settings, keyring=keyring)
    app.add_middleware(http.Head)
    return app


def create_app(daemon: Daemon, keyring: Keyring) -> FastAPI:
    app = guarded_app(daemon.settings, keyring)
    app.include_router(run_routes(daemon))
    app.include_router(inferlet_routes(daemon.catalog))
    app.include_router(snapshot_routes(daemon.settings, daemon.data.snapshots))
    app.include_router(training_routes(daemon))
    app.include_router(openai_routes(daemon))
    app.include_router(response_routes(daemon))
    app.include_router(tokenizer_routes(daemon))
    app.include_router(anthropic_routes(daemon))
    add_page_routes(app)
    add_reference_routes(app)

    def end_runs_of(key: str) -> None:
        for record in daemon.records.running:
            if record.key == key:
                record.stop("denied", REVOKED)

    keyring.on_revoked.append(end_runs_of)

    not_ready: responses.Responses = {503: {"model": responses.Health, "description": "Not ready."}}

    @app.get("/health", response_model=responses.Health, responses=not_ready)
    async def health() -> Response:
        """200 while it takes runs, every model is ready and its data folder is sound, else 503."""
        return health_answer(await daemon.is_healthy() and keyring.is_usable())

    @app.get("/v1/status", response_model=responses.Status)
    async def status(who: Who, check: bool = False) -> Response:
        """The models with their pages, and the workers. `check` accounts for every page.

        An operator's key also gets each tenant's figures.
        """
        return answer(await daemon.status(who, check))

    @app.get("/metrics", response_class=Response, responses=TEXT)
    async def figures(who: Who) -> Response:
        """For Prometheus."""
        return metrics.exposition(await metrics.gather(daemon, app.state.refused, who.is_operator))

    return app


def health_answer(healthy: bool) -> Response:
    return answer({"status": "ok"}) if healthy else answer({"status": "unavailable"}, 503)
