"""What is stored of a response, and how a request builds on it."""

import json
from typing import NamedTuple

from tartlet.daemon.api.generation.chat import MAX_MESSAGES
from tartlet.daemon.api.http import BadParameter
from tartlet.daemon.api.openai.responses import ids
from tartlet.daemon.api.openai.responses.body import ResponseBody
from tartlet.daemon.api.responses import Json
from tartlet.daemon.core import Daemon
from tartlet.errors import TartletError

MAX_REFERRED = 256  # Responses whose items one request may refer to.
_BEFORE_OUTPUT = '{"response": {"output": '


class Stored(NamedTuple):
    """As a JSON object, this is a record of the stored responses."""

    response: Json
    items: list[Json]  # Its input, after all the items of the responses that it follows.
    tokens: list[int]  # Of its prompt and its answer.

    def record(self) -> str:
        """The output comes first, so that a reference to it needs no more of the record parsed."""
        return json.dumps(self._replace(response={"output": None} | self.response)._asdict())


async def load(daemon: Daemon, tenant: str, id: str) -> Stored:
    return Stored(**json.loads(await _record(daemon, tenant, id)))


async def conversation(
    daemon: Daemon, tenant: str, body: ResponseBody
) -> tuple[list[Json], list[int]]:
    """All its items, and the tokens of the response that it follows.

    What it takes from stored responses may be as large as a request.
    """
    items = []
    tokens = []
    size = 0
    if body.previous_response_id is not None:
        record = await _record(daemon, tenant, body.previous_response_id)
        _check_size(daemon, size := len(record))
        before = Stored(**json.loads(record))
        items = before.items + before.response["output"]
        tokens = before.tokens
    outputs: dict[str, dict[str, Json]] = {}  # By the ids of a response and of its item.
    for item in body.items():
        if item.get("type") == "item_reference" or item.keys() == {"id"}:
            id = str(item.get("id"))
            if (source := ids.response_of(id)) not in outputs:
                if not source or len(outputs) == MAX_REFERRED:
                    raise _bad_reference(id)
                output, parsed = _output_in(await _record(daemon, tenant, source))
                _check_size(daemon, size := size + parsed)
                outputs[source] = {each["id"]: each for each in output}
            if not (item := outputs[source].pop(id, {})):
                raise _bad_reference(id)
        items.append(item)
    if len(items) > MAX_MESSAGES:
        raise BadParameter("input", f"a conversation may have {MAX_MESSAGES:,} items. Shorten it.")
    return items, tokens


def missing(id: str) -> TartletError:
    return TartletError(
        "not-found",
        f'no response {id[:64]!r} is stored. It may have had "store": false, or have been deleted, '
        "expired (--response-ttl) or made room (--response-space). Send the whole conversation.",
    )


async def _record(daemon: Daemon, tenant: str, id: str) -> str:
    if not ids.is_response_id(id) or not (record := await daemon.data.responses.get(tenant, id)):
        raise missing(id)
    return record


def _output_in(record: str) -> tuple[list[Json], int]:
    """And how much was parsed for it. The format leaves the order of members open."""
    if record.startswith(_BEFORE_OUTPUT):
        return json.JSONDecoder().raw_decode(record, len(_BEFORE_OUTPUT))
    return json.loads(record)["response"]["output"], len(record)


def _check_size(daemon: Daemon, size: int) -> None:
    if size > (mib := daemon.settings.upload_size) << 20:
        message = f"the stored part of a conversation may have {mib:,} MiB (--upload-size)."
        raise BadParameter("input", f"{message} Send a shorter one.")


def _bad_reference(id: str) -> BadParameter:
    return BadParameter(
        "input",
        f"{id[:80]!r} is no output item of a stored response, or comes twice, or the input refers "
        f"to over {MAX_REFERRED} responses. Send the item itself.",
    )
