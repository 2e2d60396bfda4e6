"""The routes of responses, and what is stored for each."""

import json
from typing import Annotated, Literal, NamedTuple

from fastapi import APIRouter, Query, Request, Response

from tartlet.daemon.api.authentication import Who
from tartlet.daemon.api.generation import answering, names
from tartlet.daemon.api.generation.giving import give, tokenize
from tartlet.daemon.api.generation.runs import Runs
from tartlet.daemon.api.http import BadParameter, answer
from tartlet.daemon.api.openai import shapes
from tartlet.daemon.api.openai.responses import ids
from tartlet.daemon.api.openai.responses.body import ResponseBody
from tartlet.daemon.api.openai.responses.writing import ResponseWriter
from tartlet.daemon.api.responses import EVENTS, NO_422, Json
from tartlet.daemon.core import Daemon
from tartlet.daemon.storage.responses import too_large
from tartlet.errors import TartletError

MAX_REFERRED = 256  # Responses whose items one request may refer to.


class Stored(NamedTuple):
    """As a JSON object, this is a record of the stored responses."""

    response: Json
    items: list[Json]  # Its input, after all the items of the responses that it follows.
    tokens: list[int]  # Of its prompt and its answer.


def response_routes(daemon: Daemon) -> APIRouter:
    router = APIRouter(prefix="/v1/responses", responses=shapes.REFUSALS)
    responses = daemon.data.responses

    async def load(tenant: str, id: str) -> Stored:
        if not ids.is_response_id(id) or not (record := await responses.get(tenant, id)):
            raise _missing(id)
        return Stored(**json.loads(record))

    async def conversation(tenant: str, body: ResponseBody) -> tuple[list[Json], list[int]]:
        """All its items, and the tokens of the response that it follows."""
        items = []
        tokens = []
        if body.previous_response_id is not None:
            before = await load(tenant, body.previous_response_id)
            items = before.items + before.response["output"]
            tokens = before.tokens
        outputs: dict[str, list[Json]] = {}
        for item in body.items():
            if item.get("type") == "item_reference" or item.keys() == {"id"}:
                if (source := ids.response_of(str(item.get("id")))) not in outputs:
                    if not source or len(outputs) == MAX_REFERRED:
                        raise _bad_reference(item)
                    outputs[source] = (await load(tenant, source)).response["output"]
                if not (found := [each for each in outputs[source] if each["id"] == item["id"]]):
                    raise _bad_reference(item)
                item = found[0]
            items.append(item)
        return items, tokens

    @router.post("", response_model=shapes.ModelResponse, responses=EVENTS, openapi_extra=NO_422)
    async def create_response(who: Who, body: ResponseBody, request: Request) -> Response:
        """Answers a conversation, as OpenAI's route does. The model may be TECHNIQUE@MODEL."""
        if body.store and not (own := daemon.settings.of(who.tenant)).response_space:
            raise too_large(own)
        items, previous = await conversation(who.tenant, body)
        id = ids.new_response_id(request.headers.get(ids.CONVERSATION_HEADER, ""))

        async def keep(response: Json, tokens: list[int]) -> None:
            if body.store:
                record = json.dumps(Stored(response, items, tokens)._asdict())
                await responses.save(who.tenant, id, record)

        runs, updates = await answering.begin(daemon, who, body.chat(items), previous)
        return await give(request, runs, updates, ResponseWriter(id, body, runs, keep), body.stream)

    @router.post("/input_tokens", response_model=shapes.InputTokens, openapi_extra=NO_422)
    async def count_input_tokens(who: Who, body: ResponseBody, request: Request) -> Response:
        """The length of the prompt that the same request would have."""
        items, previous = await conversation(who.tenant, body)
        runs = Runs(daemon, who, await names.resolve(daemon, who.tenant, body.model))
        found = await tokenize(request, runs, body.chat(items).to_count() | {"previous": previous})
        return answer({"object": "response.input_tokens", "input_tokens": found["count"]})

    @router.get("/{id}", response_model=shapes.ModelResponse, openapi_extra=NO_422)
    async def get_response(who: Who, id: str, stream: bool = False) -> Response:
        """A stored response."""
        if stream:
            raise BadParameter("stream", "a stored response has no events. Leave out stream.")
        return answer((await load(who.tenant, id)).response)

    @router.get("/{id}/input_items", response_model=shapes.Items, openapi_extra=NO_422)
    async def list_input_items(
        who: Who,
        id: str,
        after: str = "",
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        """What a stored response answers, with the items of the responses that it follows."""
        stored = await load(who.tenant, id)
        items = [_listed(item, ids.item_id("in", id, n)) for n, item in enumerate(stored.items)]
        items = items if order == "asc" else items[::-1]
        places = {"": 0} | {item["id"]: number for number, item in enumerate(items, 1)}
        if (start := places.get(after)) is None:
            raise BadParameter("after", "after must be the id of one of these items.")
        page = items[start : start + limit]
        ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {}
        return answer(
            {"object": "list", "data": page, "has_more": start + limit < len(items)} | ends
        )

    @router.delete("/{id}", response_model=shapes.Deleted, openapi_extra=NO_422)
    async def delete_response(who: Who, id: str) -> Response:
        """Those that follow it keep their own copies of its items."""
        if not ids.is_response_id(id) or not await responses.delete(who.tenant, id):
            raise _missing(id)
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


def _missing(id: str) -> TartletError:
    return TartletError(
        "not-found",
        f'no response {id[:64]!r} is stored. It may have had "store": false, or have been deleted, '
        "expired (--response-ttl) or made room (--response-space). Send the whole conversation.",
    )


def _bad_reference(item: Json) -> BadParameter:
    return BadParameter(
        "input",
        f"{item.get('id')!r:.80} is no output item of a stored response, or the input refers to "
        f"over {MAX_REFERRED} responses. Send the item itself.",
    )
