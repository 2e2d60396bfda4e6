"""The routes themselves."""

from collections import Counter
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from tartlet.daemon.api.authentication import Who
from tartlet.daemon.api.generation import answering, names
from tartlet.daemon.api.generation.giving import give, tokenize
from tartlet.daemon.api.generation.runs import Runs
from tartlet.daemon.api.http import BadParameter, answer
from tartlet.daemon.api.openai import shapes
from tartlet.daemon.api.openai.responses import ids
from tartlet.daemon.api.openai.responses.body import ResponseBody
from tartlet.daemon.api.openai.responses.stored import Stored, conversation, load, missing
from tartlet.daemon.api.openai.responses.writing import ResponseWriter
from tartlet.daemon.api.responses import EVENTS, Json
from tartlet.daemon.core import Daemon
from tartlet.daemon.storage.responses import too_large


def response_routes(daemon: Daemon) -> APIRouter:
    router = APIRouter(prefix="/v1/responses")
    responses = daemon.data.responses

    @router.post("", response_model=shapes.ModelResponse, responses=EVENTS)
    async def create_response(who: Who, body: ResponseBody, request: Request) -> Response:
        """Answers a conversation, as OpenAI's route does. The model may be TECHNIQUE@MODEL."""
        if body.store and not (own := daemon.settings.of(who.tenant)).response_space:
            raise too_large(own)
        items, previous = await conversation(daemon, who.tenant, body)
        id = ids.new_response_id(request.headers.get(ids.CONVERSATION_HEADER, ""))

        async def keep(response: Json, tokens: list[int]) -> None:
            if body.store:
                await responses.save(who.tenant, id, Stored(response, items, tokens).record())

        runs, updates = await answering.begin(daemon, who, body.chat(items), previous)
        writer = ResponseWriter(id, body, runs, runs.target.defaults(daemon), keep)
        return await give(request, runs, updates, writer, body.stream)

    @router.post("/input_tokens", response_model=shapes.InputTokens)
    async def count_input_tokens(who: Who, body: ResponseBody, request: Request) -> Response:
        """The length of the prompt that the same request would have."""
        items, previous = await conversation(daemon, who.tenant, body)
        runs = Runs(daemon, who, await names.resolve(daemon, who.tenant, body.model))
        found = await tokenize(request, runs, body.chat(items).to_count() | {"previous": previous})
        return answer({"object": "response.input_tokens", "input_tokens": found["count"]})

    @router.get("/{id}", response_model=shapes.ModelResponse)
    async def get_response(who: Who, id: str, stream: bool = False) -> Response:
        """A stored response."""
        if stream:
            raise BadParameter("stream", "a stored response has no events. Leave out stream.")
        return answer((await load(daemon, who.tenant, id)).response)

    @router.get("/{id}/input_items", response_model=shapes.Items)
    async def list_input_items(
        who: Who,
        id: str,
        after: str = "",
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        """What a stored response answers, with the items of the responses that it follows."""
        stored = await load(daemon, who.tenant, id)
        items = [_listed(item, ids.item_id("in", id, n)) for n, item in enumerate(stored.items)]
        counts = Counter(item["id"] for item in items)
        for number, item in enumerate(items):
            if counts[item["id"]] > 1:  # Some clients give all their items one id.
                item["id"] = ids.item_id("in", id, number)
        items = items if order == "asc" else items[::-1]
        places = {"": 0} | {item["id"]: number for number, item in enumerate(items, 1)}
        if (start := places.get(after)) is None:
            raise BadParameter("after", "after must be the id of one of these items.")
        page = items[start : start + limit]
        ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {}
        return answer(
            {"object": "list", "data": page, "has_more": start + limit < len(items)} | ends
        )

    @router.delete("/{id}", response_model=shapes.Deleted)
    async def delete_response(who: Who, id: str) -> Response:
        """Those that follow it keep their own copies of its items."""
        if not ids.is_response_id(id) or not await responses.delete(who.tenant, id):
            raise missing(id)
        return answer({"id": id, "object": "response.deleted", "deleted": True})

    return router


def _listed(item: Json, id: str) -> Json:
    """In full, since a request may leave out an item's type and id, and give a text as it is."""
    listed = {"type": "message", "status": "completed"} | item
    if not isinstance(item.get("id"), str):
        listed["id"] = id
    if isinstance(text := item.get("content"), str):
        is_answer = item.get("role") == "assistant"
        kind = {"type": "output_text", "annotations": []} if is_answer else {"type": "input_text"}
        listed["content"] = [{"text": text, **kind}]
    return listed
