"""Answer a conversation several times: what serves the routes for chat, responses and messages.

Emits pieces and returns the prompt's length, as openai-completions does. A model that begins to
reason is left free until it has finished: only its answer is held to the schema or the tools.
"""

import asyncio
from dataclasses import replace
from itertools import accumulate
from typing import Annotated, Any, NamedTuple

from tartlet_sdk import Context, Grammar, InvalidArgument, Reply, Sampler, Step, emit


class Marks(NamedTuple):
    opening: str = "<think>"
    closing: str = "</think>"
    gap: str = ""  # What the model writes after its reasoning.
    answer: str = ""  # What then begins an answer that is no call.


async def main(
    conversation: Annotated[list[Any], "the messages"],
    samplers: Annotated[list[dict[str, Any]], "the arguments of a Sampler, for each choice"],
    options: Annotated[dict[str, Any], "arguments of generate"],
    template: dict[str, Any] | None = None,
    calls: Annotated[dict[str, Any] | None, "arguments of tool_grammar"] = None,
    bias: Annotated[list[Any] | None, "pairs of a token and what is added to its logit"] = None,
    schema: dict[str, Any] | None = None,
    top: int | None = None,
    stream: bool = False,
    adapter: str | None = None,
    reasonings: Annotated[list[list[str]] | None, "the marks that models reason between"] = None,
    budget: Annotated[int | None, "the most tokens of reasoning"] = None,
    previous: Annotated[list[int] | None, "tokens that the prompt may start with"] = None,
    detailed: Annotated[bool, "the last piece has all tokens, and those of reasoning"] = False,
    at_once: Annotated[int | None, "the most choices that hold KV"] = None,
) -> int:
    variables = {"add_generation_prompt": True} | (template or {})
    root = Context(adapter=adapter)
    model = root.model
    root.append(model.render_tokens(conversation, previous or (), **variables))
    grammar = None
    if calls:
        grammar = model.tool_grammar(**calls, schema=schema)
    elif schema is not None:
        grammar = Grammar.json(schema)
    known = [Marks(*marks) for marks in reasonings or [[]]]
    begun = conversation[-1]["content"] if variables.get("continue_final_message") else None
    marks = opened = opened_by_prompt(root, known, begun)
    is_bounded = grammar is not None or budget is not None
    if is_bounded and not opened and begun is None:
        marks = await about_to_open(root, known)

    async def choose(index: int, drawing: dict[str, Any]) -> None:
        sampler = Sampler(bias=dict(bias or ()), count_from=len(root), **drawing)
        with root.fork() as context:
            choice = Choice(index, context, sampler, options, top, stream)
            choice.show(marks.opening if marks else "")
            if marks and is_bounded:
                context.append([] if opened else marks.opening)
                await choice.reason(marks, budget, marks.gap + ("" if calls else marks.answer))
            reply = await choice.answer(grammar)
            last = {"finish_reason": reply.finish_reason, "prompt_tokens": len(root)}
            if isinstance(reply.stopped_by, str):
                last["stop_string"] = reply.stopped_by
            if detailed:
                last |= {"tokens": context.tokens, "reasoning_tokens": choice.reasoning_tokens()}
        emit({"index": index, "text": "", **last})

    async def take_turns() -> None:
        for index, drawing in waiting:
            await choose(index, drawing)

    if len(samplers) > 1:
        await root.prefill()  # Otherwise each fork would count the cached tokens.
    waiting = enumerate(samplers)
    await asyncio.gather(*(take_turns() for _ in samplers[:at_once]))
    return len(root)


def opened_by_prompt(root: Context, known: list[Marks], begun: str | None) -> Marks | None:
    """`begun` is the start of the answer, if the request gives one."""
    end = root.model.tokenizer.detokenize(root.tokens[-16:]).rstrip()
    start = (begun or "").lstrip()
    for marks in known:
        is_within = start.startswith(marks.opening) and marks.closing not in start
        if is_within or end.endswith(marks.opening):
            return marks
    return None


async def about_to_open(root: Context, known: list[Marks]) -> Marks | None:
    """A model that reasons has a token for its mark."""
    tags = (marks.opening[: marks.opening.find(">") + 1 or None] for marks in known)
    spelled = map(root.model.tokenizer.tokenize, tags)
    by_token = {ids[0]: marks for ids, marks in zip(spelled, known, strict=True) if len(ids) == 1}
    return by_token.get((await root.next(top=1))[0][0]) if by_token else None


class Choice:
    def __init__(
        self,
        index: int,
        context: Context,
        sampler: Sampler,
        options: dict[str, Any],
        top: int | None,
        stream: bool,
    ) -> None:
        self.index = index
        self.context = context
        self.sampler = sampler
        self.options = options
        self.top = top
        self.stream = stream
        self.tokenizer = context.model.tokenizer
        self.ends = context.model.stop_tokens
        self.replies: list[Reply] = []
        self.news: dict[str, Any] = {"prompt_tokens": len(context)}  # For the next piece.

    async def reason(self, marks: Marks, budget: int | None, then: str) -> None:
        sampler = replace(self.sampler, banned=self.ends, min_tokens=None)
        limits = budget, self.options.get("max_tokens")
        most = min((limit for limit in limits if limit is not None), default=None)
        reply = await self.speak(max_tokens=most, sampler=sampler, stop=marks.closing)
        if reply.stopped_by or len(reply.tokens) == budget:
            text = then if reply.stopped_by else marks.closing + then
            tokens = self.context.encode(text)
            if len(self.context) + len(tokens) <= self.context.model.context_length:
                self.context.append(tokens)
            self.show(marks.closing + then)

    async def answer(self, grammar: Grammar | None) -> Reply:
        if grammar:
            self.context.constrain(grammar)
        while True:
            sampler = replace(self.sampler, min_tokens=self.left(self.sampler.min_tokens))
            options = self.options | {"max_tokens": self.left(self.options.get("max_tokens"))}
            reply = await self.speak(sampler=sampler, **options)
            is_users_stop = reply.finish_reason == "stop" and reply.stopped_by not in self.ends
            if not (grammar and is_users_stop) or await self.could_have_ended():
                return reply
            tokens = self.context.tokens[-len(reply.tokens) - 1 :]
            shown = len(self.tokenizer.detokenize(tokens[:1])) + len(reply.text)
            self.show(self.tokenizer.detokenize(tokens)[shown:])

    async def could_have_ended(self) -> bool:
        """Before its last token. Within a call it could not, and so a stop there is none."""
        with self.context.fork() as before:
            try:
                await before.truncate(len(before) - 1).generate(
                    1, sampler=Sampler(allowed=self.ends)
                )
            except InvalidArgument:
                return False
        return True

    async def speak(self, **given: Any) -> Reply:
        if self.stream:
            async for step in (steps := self.context.stream(top=self.top or 0, **given)):
                self.show(step.text, [step])
            reply = steps.reply
        else:
            reply = await self.context.generate(top=self.top or 0, **given)
            self.show(reply.text, [] if self.top is None else reply.steps)
        self.replies.append(reply)
        return reply

    def show(self, text: str, steps: list[Step] | None = None) -> None:
        if self.top is not None and steps is not None:
            self.news["logprobs"] = [self.row(s) for s in steps if s.token not in self.ends]
        if text or steps is not None:
            emit({"index": self.index, "text": text, **self.news})
            self.news = {}

    def row(self, step: Step) -> list[Any]:
        tokens, logprobs = zip((step.token, step.logprob), *step.top, strict=True)
        return list(zip(map(bytes.hex, self.tokenizer.vocabulary(tokens)), logprobs, strict=True))

    def left(self, count: int | None) -> int | None:
        return count and max(0, count - sum(len(reply.tokens) for reply in self.replies))

    def reasoning_tokens(self) -> int:
        first = self.replies[0]
        if not first.reasoning:
            return 0
        end = first.text.find(first.reasoning) + len(first.reasoning)
        starts = accumulate((len(step.text) for step in first.steps[:-1]), initial=0)
        return sum(start < end for start in starts)
