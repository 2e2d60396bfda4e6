"""The forms in which models write tool calls and reasoning.

A form is defined once, by how its text looks. Its reader, its grammar and its writer all follow
from that. Reading is lenient about white space; the grammar and the writer are exact.
"""

import json
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

GEMMA_QUOTE = '<|"|>'
SHORT_ID = "[A-Za-z0-9]{9}"  # Mistral's templates demand it.
PLACEHOLDERS = {
    "$NAME": r"""(?P<name>[^\s<>"'{}\[\]]{1,128})""",
    "$KEY": r'(?P<key>[^<>"\n]{1,128}+)',
    "$IS_STRING": "(?P<is_string>true|false)",
    "$ID": r"[\w-]{1,64}",
    "$INDEX": r"\d{1,9}",
    "$TYPE": r"(?:<\|channel\|>|<\|constrain\|>|[\w ]){0,40}",
}
_OBJECT_START = '{"name": "$NAME"'
_OBJECT = _OBJECT_START + ', "arguments": $ARGUMENTS}'
_WORD = re.compile(r"\$[A-Z_]+|<[^<>$\s]*>|\[[A-Z_]+\]|<?[^\s$<\[]+|\S")


class Reasoning(NamedTuple):
    opening: str
    closing: str
    gap: str = ""  # What the model writes next.
    answer: str = ""  # What then begins an answer that is no call.


THINK = Reasoning("<think>", "</think>", "\n\n")
CHANNELS = Reasoning(
    "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>"
)
REASONINGS = (
    THINK,
    CHANNELS,
    Reasoning("<|channel>thought", "<channel|>"),
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<seed:think>", "</seed:think>"),
)


@dataclass(frozen=True)
class Form:
    """A reply's calls are `opening`, then each `call` with `between` between them, then `closing`.

    $ARGUMENTS is a JSON object, unless there is a `parameter`: then it is one of those for each.
    """

    family: str
    call: str
    opening: str = ""
    between: str = ""
    closing: str = ""
    parameter: str = ""
    quote: str = '"'  # With another, strings have no escapes and keys have no quotes.
    single: bool = False  # The model makes one call at a time.
    is_like_prose: bool = False  # So it is a call only if it names a tool that is offered.

    @cached_property
    def is_object(self) -> bool:
        """Name and arguments are members of one JSON object, which may be in any order."""
        return _OBJECT_START in self.call

    @cached_property
    def mark(self) -> str:
        """What calls begin with."""
        return "{" if self.call.startswith("{") and not self.opening else self._words()[0]

    @cached_property
    def head(self) -> str:
        """Of a call: up to its object, or else its arguments."""
        return self.call.partition(_OBJECT_START if self.is_object else "$ARGUMENTS")[0]

    @cached_property
    def tail(self) -> str:
        return self.call.partition("$ARGUMENTS}" if self.is_object else "$ARGUMENTS")[2]

    def write(self, calls: list[dict[str, Any]]) -> str:
        """Of calls in the form of OpenAI's API, with their arguments as objects."""
        texts = (self._write_call(call, number) for number, call in enumerate(calls))
        return self.opening + self.between.join(texts) + self.closing

    def _write_call(self, call: dict[str, Any], number: int) -> str:
        arguments = call["function"]["arguments"]
        if self.parameter:
            written = "".join(self._write_parameter(*member) for member in arguments.items())
        else:
            written = _json(arguments) if self.quote == '"' else _unescaped(arguments, self.quote)
        name = call["function"]["name"]
        values = {"NAME": name, "ARGUMENTS": written, "ID": call.get("id", number)}
        return fill(self.call, **values, INDEX=number, TYPE=" json")

    def _write_parameter(self, key: str, value: Any) -> str:
        is_string = isinstance(value, str)
        text = value if is_string else _json(value)
        return fill(self.parameter, KEY=key, VALUE=text, IS_STRING=_json(is_string))

    def _words(self) -> list[str]:
        return _WORD.findall(self.opening + self.call)


def fill(text: str, **values: object) -> str:
    """Placeholders that are not given stay."""
    return re.sub(r"\$([A-Z_]+)", lambda found: str(values.get(found[1], found[0])), text)


def pattern_of(text: str) -> str:
    """A regex for a part of a form, with any white space before each of its words."""
    words = (PLACEHOLDERS.get(word) or re.escape(word) for word in _WORD.findall(text))
    return "".join(rf"\s*+{word}" for word in words)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _unescaped(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_unescaped(value[key], quote)}" for key in value) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_unescaped(member, quote) for member in value) + "]"
    return quote + value + quote if isinstance(value, str) else _json(value)


def _listed(family: str, opening: str, closing: str = "]") -> Form:
    return Form(family, _OBJECT, opening, ", ", closing)


def _deepseek(call: str, between: str) -> Form:
    whole = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return Form("DeepSeek", whole, "<｜tool▁calls▁begin｜>", between, "<｜tool▁calls▁end｜>")


def _invoke(family: str, prefix: str, outer: str, attribute: str = "") -> Form:
    return Form(
        family,
        f'<{prefix}invoke name="$NAME">\n$ARGUMENTS</{prefix}invoke>\n',
        opening=f"<{prefix}{outer}>\n",
        closing=f"</{prefix}{outer}>",
        parameter=f'<{prefix}parameter name="$KEY"{attribute}>$VALUE</{prefix}parameter>\n',
    )


def _glm(space: str) -> Form:
    return Form(
        "GLM",
        f"<tool_call>$NAME{space}$ARGUMENTS</tool_call>",
        between=space,
        parameter=f"<arg_key>$KEY</arg_key>{space}<arg_value>$VALUE</arg_value>{space}",
    )


HERMES = Form("Hermes", f"<tool_call>\n{_OBJECT}\n</tool_call>", between="\n")
_LLAMA = Form("Llama", _OBJECT.replace('"arguments"', '"parameters"'), between="; ", single=True)
_QWEN_XML = Form(
    "Qwen3-Coder",
    "<tool_call>\n<function=$NAME>\n$ARGUMENTS</function>\n</tool_call>",
    between="\n",
    parameter="<parameter=$KEY>\n$VALUE\n</parameter>\n",
)
# The model may name the tool before its channel, as its template does, or after it.
GPT_OSS = (
    Form("gpt-oss", " to=functions.$NAME<|channel|>commentary$TYPE<|message|>$ARGUMENTS"),
    Form("gpt-oss", "<|channel|>commentary to=functions.$NAME$TYPE<|message|>$ARGUMENTS"),
    Form("gpt-oss", " to=functions.$NAME<|channel|>analysis$TYPE<|message|>$ARGUMENTS"),
    Form("gpt-oss", "<|channel|>analysis to=functions.$NAME$TYPE<|message|>$ARGUMENTS"),
)
# Those that may follow text, or in Llama's case begin an answer.
FORMS = (
    HERMES,
    _listed("Hermes", "<tool_call>[", "]</tool_call>"),
    Form("Hermes", "<tool_call>$NAME\n$ARGUMENTS\n</tool_call>", between="\n"),
    _LLAMA,
    replace(_LLAMA, opening="<|python_tag|>"),
    replace(_LLAMA, opening="<|python_tag|>[", between=", ", closing="]"),
    Form("Llama", "<|python_tag|>$NAME$ARGUMENTS", single=True, is_like_prose=True),
    Form("Functionary", "<function=$NAME>$ARGUMENTS</function>", is_like_prose=True),
    _listed("Mistral", "[TOOL_CALLS]["),
    _listed("Mistral", "[TOOL_CALLS] ["),
    Form("Mistral", "[TOOL_CALLS]$NAME[ARGS]$ARGUMENTS"),
    Form("Mistral", "[TOOL_CALLS]$NAME[CALL_ID]$ID[ARGS]$ARGUMENTS"),
    Form("Mistral", "[TOOL_CALLS]$NAME$ARGUMENTS"),
    Form("Mistral", f"[TOOL_CALLS]{_OBJECT}"),
    _QWEN_XML,
    # The model often leaves out the first tag.
    replace(_QWEN_XML, call=_QWEN_XML.call.removeprefix("<tool_call>\n"), is_like_prose=True),
    Form(
        "Seed",
        "<seed:tool_call>\n<function=$NAME>\n$ARGUMENTS</function>\n</seed:tool_call>",
        between="\n",
        parameter="<parameter=$KEY>$VALUE</parameter>\n",
    ),
    _glm("\n"),
    _glm(""),
    _deepseek("function<｜tool▁sep｜>$NAME\n```json\n$ARGUMENTS\n```", "\n"),
    _deepseek("$NAME<｜tool▁sep｜>$ARGUMENTS", ""),
    _invoke("DeepSeek", "｜DSML｜", "function_calls", ' string="$IS_STRING"'),
    _invoke("DeepSeek", "｜DSML｜", "tool_calls", ' string="$IS_STRING"'),
    _invoke("MiniMax", "", "minimax:tool_call"),
    Form("MiniMax", f"{_OBJECT}\n", "<tool_calls>\n", closing="</tool_calls>"),
    _listed("Granite", "<|tool_call|>["),
    _listed("Apriel", "<tool_calls>[", "]</tool_calls>"),
    _listed("Nemotron", "<TOOLCALL>[", "]</TOOLCALL>"),
    Form("Gemma", "<|tool_call>call:$NAME$ARGUMENTS<tool_call|>", quote=GEMMA_QUOTE),
    Form(
        "Kimi",
        "<|tool_call_begin|>functions.$NAME:$INDEX<|tool_call_argument_begin|>$ARGUMENTS"
        "<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
    Form(
        "Solar",
        "<|tool_call:begin|>$ID<|tool_call:name|>$NAME<|tool_call:args|>$ARGUMENTS<|tool_call:end|>",
        opening="<|tool_calls|>",
    ),
    Form("GigaChat", f"<|function_call|>{_OBJECT}", single=True),
)
