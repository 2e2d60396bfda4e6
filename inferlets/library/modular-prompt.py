"""Continue a prompt made of modules whose KV is computed once and reused in any combination.

Prompt Cache (Gim et al., 2024): each module is computed apart from the others, at positions that
the whole list of modules fixes, and is shared for ten minutes. A later run with the same list joins
the pages of those that it uses, and computes only its own prompt.
"""

import asyncio
import hashlib
from typing import Annotated

from tartlet_sdk import Context, InvalidArgument, NotFound, Page, Pass, Sequence


async def main(
    modules: Annotated[list[str], "all the reusable texts, always in the same order"],
    prompt: Annotated[str, "the text that follows them"],
    use: Annotated[list[int] | None, "the numbers of the modules to use, from 0; else all"] = None,
    max_tokens: Annotated[int, "the most tokens to add"] = 64,
) -> str:
    chosen = sorted(set(range(len(modules)) if use is None else use))
    if not chosen or chosen[0] < 0 or chosen[-1] >= len(modules):
        raise InvalidArgument(f"use at least one module, by a number below {len(modules)}.")
    if "join" not in (model := Context().model).capabilities:
        raise InvalidArgument(f"{model.name} has recurrent layers, which can't join modules.")
    encoded = [Context().encode(text) for text in modules]

    async def pages_of(number: int) -> list[Page]:
        tokens, start = encoded[number], sum(map(len, encoded[:number]))
        name = "module-" + hashlib.sha256(repr((start, tokens)).encode()).hexdigest()
        try:
            module = await Sequence.take(name)
        except NotFound:
            module = Sequence()
            await Pass(module).run(tokens, positions=range(start, start + len(tokens)))
        await module.share(name, ttl=600)
        return module.pages()

    parts = await asyncio.gather(*map(pages_of, chosen))
    context = Context.join(page for pages in parts for page in pages)
    return (await context.append(prompt).generate(max_tokens)).text
