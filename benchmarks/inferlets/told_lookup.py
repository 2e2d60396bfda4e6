"""The library's prompt-lookup, as `lookup.py` beside it, with each pass told what it has picked."""

from typing import Any

import lookup

from tartlet_sdk import Context


async def main(prompt: str, answer: list[int]) -> dict[str, Any]:
    start = len(Context().user(prompt).assistant("", open=True))

    class Told(Context):
        async def forward(self, tokens: list[int], **options: Any) -> Any:
            picks = answer[len(self) - start :]
            result = await super().forward(tokens, **options)
            for readout, token in zip(result, picks, strict=False):
                readout.token = token
            return result

    lookup.Context = Told
    return await lookup.main(prompt, max_tokens=len(answer))
