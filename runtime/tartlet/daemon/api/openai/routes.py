"""The routes for models, completions, chat and embeddings."""

import struct
import time
from base64 import b64encode
from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from tartlet.daemon.api import http
from tartlet.daemon.api.authentication import Who
from tartlet.daemon.api.generation import answering, names
from tartlet.daemon.api.generation.chat import ChatBody
from tartlet.daemon.api.generation.giving import give
from tartlet.daemon.api.generation.runs import Runs, usage_of
from tartlet.daemon.api.http import BadParameter, answer
from tartlet.daemon.api.openai import shapes
from tartlet.daemon.api.openai.answers import CHAT, TEXT, ChoicesWriter
from tartlet.daemon.api.openai.bodies import CompletionBody, EmbeddingBody
from tartlet.daemon.api.openai.choices import ChatChoice, TextChoice
from tartlet.daemon.api.responses import EVENTS, Json
from tartlet.daemon.core import Daemon


def openai_routes(daemon: Daemon) -> APIRouter:
    router = APIRouter()

    started = int(time.time())

    def card(name: str) -> Json:
        """With the fields that Anthropic's clients read too."""
        date = datetime.fromtimestamp(started, UTC).isoformat()
        theirs = {"type": "model", "display_name": name, "created_at": date, "lifecycle": "active"}
        return {"id": name, "object": "model", "created": started, "owned_by": "tartlet"} | theirs

    @router.get("/v1/models", response_model=shapes.Models)
    async def list_models(who: Who) -> Response:
        """The served models and adapters, then each model as TECHNIQUE@MODEL."""
        cards = map(card, await names.all_names(daemon, who.tenant))
        return answer({"object": "list", "data": list(cards), "has_more": False})

    @router.get("/v1/models/{name:path}", response_model=shapes.Model)
    async def describe_model(who: Who, name: str) -> Response:
        """404 unless a request could name this model."""
        await names.resolve(daemon, who.tenant, name)
        return answer(card(name))

    @router.post("/v1/completions", response_model=shapes.Choices, responses=EVENTS)
    async def complete(who: Who, body: CompletionBody, request: Request) -> Response:
        """Continues texts, as OpenAI's route of this name does."""
        target = await names.resolve_plain(daemon, who.tenant, body.model)
        runs = Runs(daemon, who, target)
        arguments = body.with_defaults(target.defaults(daemon)).arguments()
        pieces = runs.choices("openai-completions", arguments)
        writer = ChoicesWriter(TEXT, body, runs, TextChoice)
        return await give(request, runs, pieces, writer, body.stream)

    @router.post("/v1/chat/completions", response_model=shapes.Choices, responses=EVENTS)
    async def chat(who: Who, body: ChatBody, request: Request) -> Response:
        """Answers a conversation, as OpenAI's route does. The model may be TECHNIQUE@MODEL."""
        runs, updates = await answering.begin(daemon, who, body)
        writer = ChoicesWriter(CHAT, body, runs, ChatChoice)
        return await give(request, runs, updates, writer, body.stream)

    @router.post("/v1/embeddings", response_model=shapes.Embeddings)
    async def embed(who: Who, body: EmbeddingBody, request: Request) -> Response:
        """The unit vectors of the library's `embed`."""
        runs = Runs(daemon, who, await names.resolve_plain(daemon, who.tenant, body.model))
        try:
            return answer(await http.while_connected(request, _embeddings(runs, body)))
        finally:
            runs.stop()

    return router


async def _embeddings(runs: Runs, body: EmbeddingBody) -> Json:
    kind = "prompts" if isinstance(body.input[0], str) else "tokens"
    record = await runs.launch_own("embed", {kind: body.input})
    vectors = await record.result()
    if body.dimensions not in (None, size := len(vectors[0])):
        message = f"the embeddings of {body.model} have {size} dimensions, and can't be shortened."
        raise BadParameter("dimensions", message)
    if body.encoding_format == "base64":
        vectors = [b64encode(struct.pack(f"<{size}f", *vector)).decode() for vector in vectors]
    data = [{"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(vectors)]
    used = usage_of(record)
    tokens = used["computed_tokens"] + used["cached_tokens"]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": body.model, "data": data, "usage": usage}
