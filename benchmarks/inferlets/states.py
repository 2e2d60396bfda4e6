"""Gives the final hidden state at each token. With lists, it also runs on the first release."""

from tartlet_sdk import Context, emit


async def main(prompts: list[list[int]], arrays: bool, streamed: bool) -> list | None:
    options = {"arrays": True} if arrays else {}
    found = []
    for tokens in prompts:
        with Context() as context:
            everywhere = range(len(tokens))
            readouts = await context.forward(tokens, hidden=-1, readouts=everywhere, **options)
        states = [readout.hidden for readout in readouts]
        if arrays:
            from tartlet_sdk import Array

            states = Array(states)
        if streamed:
            emit(states)
        else:
            found.append(states)
    return None if streamed else found
