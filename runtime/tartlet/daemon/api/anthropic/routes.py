"""The routes themselves."""

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from tartlet.daemon.api.anthropic.body import CountBody, MessageBody
from tartlet.daemon.api.anthropic.writing import MessageWriter
from tartlet.daemon.api.authentication import Who
from tartlet.daemon.api.generation import answering, names
from tartlet.daemon.api.generation.giving import give, tokenize
from tartlet.daemon.api.generation.runs import Runs
from tartlet.daemon.api.http import answer
from tartlet.daemon.api.responses import EVENTS, Json
from tartlet.daemon.core import Daemon


class Message(BaseModel):
    id: str
    type: str
    role: str
    model: str
    content: list[Json]
    stop_reason: str
    stop_sequence: str | None
    usage: Json


class TokenCount(BaseModel):
    input_tokens: int


def anthropic_routes(daemon: Daemon) -> APIRouter:
    router = APIRouter(prefix="/v1/messages")

    @router.post("", response_model=Message, responses=EVENTS)
    async def create_message(who: Who, body: MessageBody, request: Request) -> Response:
        """Answers a conversation, as Anthropic's route does. The model may be TECHNIQUE@MODEL."""
        runs, updates = await answering.begin(daemon, who, body.chat(), demanded=body.demanded())
        return await give(request, runs, updates, MessageWriter(body, runs), body.stream)

    @router.post("/count_tokens", response_model=TokenCount)
    async def count_tokens(who: Who, body: CountBody, request: Request) -> Response:
        """The length of the prompt that the same request would have."""
        runs = Runs(daemon, who, await names.resolve(daemon, who.tenant, body.model))
        found = await tokenize(request, runs, body.chat().to_count())
        return answer({"input_tokens": found["count"]})

    return router
