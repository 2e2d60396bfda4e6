"""Give the first token after a prompt, whose KV may be restored from a snapshot."""

from tartlet_sdk import Context


async def main(prompt: list[int], load: bool = False, save: bool = False) -> int:
    context = await Context.load("prefix", expect=prompt) if load else Context()
    context.append(prompt[len(context) :])
    if save:
        await context.save("prefix")
    return (await context.generate(1)).tokens[0]
