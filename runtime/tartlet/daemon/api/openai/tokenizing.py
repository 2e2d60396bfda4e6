"""/tokenize and /detokenize, in vLLM's form."""

from typing import Any, Self

from fastapi import APIRouter, Request, Response
from pydantic import Field, model_validator

from tartlet.daemon.api.authentication import Who
from tartlet.daemon.api.generation import names
from tartlet.daemon.api.generation.bodies import Body, Count
from tartlet.daemon.api.generation.chat import chat_body
from tartlet.daemon.api.generation.giving import tokenize
from tartlet.daemon.api.generation.runs import Runs
from tartlet.daemon.api.http import BadParameter, answer
from tartlet.daemon.api.openai import shapes
from tartlet.daemon.api.openai.choices import spelling
from tartlet.daemon.api.responses import Json
from tartlet.daemon.core import Daemon

_OF_MESSAGES = {"tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"}


class TokenizeBody(Body):
    model: str = Field("", description="By default the first.")
    prompt: str | None = None
    add_special_tokens: bool = Field(True, description="A prompt gets the model's BOS token.")
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise BadParameter("prompt", "give either prompt or messages.")
        for name in self.model_fields_set & _OF_MESSAGES if self.messages is None else ():
            if getattr(self, name) != TokenizeBody.model_fields[name].default:
                raise BadParameter(name, f"{name} needs messages, and not a prompt.")
        return self

    def arguments(self) -> Json:
        own = {"spelled": self.return_token_strs}
        if self.prompt is not None:
            return own | {"prompt": self.prompt, "bos": self.add_special_tokens}
        fields = {name: getattr(self, name) for name in self.model_fields_set & _OF_MESSAGES}
        chat = chat_body(fields | {"model": self.model, "messages": self.messages})
        return own | {"conversation": chat.messages, "template": chat.template()}


class DetokenizeBody(Body):
    model: str = Field("", description="By default the first.")
    tokens: list[Count]


def tokenizer_routes(daemon: Daemon) -> APIRouter:
    router = APIRouter()

    async def runs_for(who: Who, model: str) -> Runs:
        await daemon.loaded()
        target = await names.resolve(daemon, who.tenant, model or next(iter(daemon.backends)))
        return Runs(daemon, who, target)

    @router.post("/tokenize", response_model=shapes.Tokenized)
    async def to_tokens(who: Who, body: TokenizeBody, request: Request) -> Response:
        """The tokens of a prompt, or of a conversation as the chat route would compute it."""
        found = await tokenize(request, await runs_for(who, body.model), body.arguments())
        spelled = list(map(spelling, found.pop("hex"))) if body.return_token_strs else None
        return answer(found | {"token_strs": spelled})

    @router.post("/detokenize", response_model=shapes.Detokenized)
    async def to_text(who: Who, body: DetokenizeBody, request: Request) -> Response:
        """The text of tokens, special ones included."""
        runs = await runs_for(who, body.model)
        return answer(await tokenize(request, runs, {"tokens": body.tokens}))

    return router
