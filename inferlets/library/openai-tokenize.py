"""Turn a prompt or a conversation into tokens, or tokens into text: what serves /tokenize."""

from typing import Annotated, Any

from tartlet_sdk import Context


async def main(
    prompt: str | None = None,
    bos: Annotated[bool, "a prompt starts with the BOS token, if the model has one"] = True,
    conversation: Annotated[list[Any] | None, "messages"] = None,
    template: Annotated[dict[str, Any] | None, "variables of the chat template"] = None,
    previous: Annotated[list[int] | None, "tokens that the conversation may start with"] = None,
    tokens: Annotated[list[int] | None, "gives their text instead"] = None,
    spelled: Annotated[bool, "also gives each token's bytes, in hexadecimal"] = False,
    only_count: bool = False,
) -> dict[str, Any]:
    context = Context()
    model = context.model
    if tokens is not None:
        return {"prompt": model.tokenizer.detokenize(tokens)}
    if conversation is not None:
        tokens = model.render_tokens(conversation, previous or (), **template or {})
    else:
        tokens = context.encode(prompt or "") if bos else model.tokenizer.tokenize(prompt or "")
    found: dict[str, Any] = {"count": len(tokens), "max_model_len": model.context_length}
    if spelled:
        found["hex"] = [piece.hex() for piece in model.tokenizer.vocabulary(tokens)]
    return found if only_count else found | {"tokens": tokens}
