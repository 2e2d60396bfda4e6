"""What the tests of the APIs for conversations share."""

from typing import Literal

import pydantic

HELLO = [{"role": "user", "content": "hello"}]
THINK, END_THINK = 312, 313
# A technique that stands in for a model which has learnt to call tools.
AGENT = """
import asyncio, json
from tartlet_sdk import emit

async def main(messages: list, tools: list = [], tool_choice="auto", say: str = ""):
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if say == "the messages":
        return json.dumps(messages)
    if tools and not results and not say:
        call = {"name": tools[0]["function"]["name"], "arguments": {"city": "Zürich"}}
        say = f"<think>I must look.</think>One moment.<tool_call>{json.dumps(call)}</tool_call>"
    text = say or (f"It is {results[-1]}." if results else "Hello, and welcome.")
    for start in range(0, len(text), 4):
        emit(text[start : start + 4])
        await asyncio.sleep(0.002)
    if say == "and fail":
        raise ValueError("as asked")
"""


class Verdict(pydantic.BaseModel):
    mood: Literal["good", "bad"]
    sure: bool
