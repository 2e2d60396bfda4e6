"""A chat template with a tokenizer, for tests of tool calls that need no daemon."""

import functools
import itertools
import random
import re

import jsonschema
import numpy as np
from llguidance import LLMatcher
from tokenizers import Tokenizer

import tiny
from tartlet.text.calls.grammar import tool_grammar
from tartlet.text.chat import ChatEncoder
from tartlet.text.codec import Codec
from tartlet.text.grammar import from_lark
from tartlet.text.messages import plain_messages, schemas_of
from tartlet.text.replies import ReplyReader, parts_of, split_reply
from tartlet.text.template import ChatTemplate
from tartlet_backend.grammar.lexicon import Lexicon
from tartlet_backend.protocol import backend_pb2 as pb
from toolbox import TOOLS, conversation

END = 2
SPECIAL = r'<\|[\w":]+\|>|<\|\w+>|<\w+\|>|\[(?:TOOL_CALLS|ARGS|CALL_ID)\]'
ADDED = r"</?(?:tool_call|think|arg_key|arg_value)>|<｜[\w▁]+｜>|｜DSML｜"
plain_tokenizer = functools.cache(lambda: tiny.byte_level_tokenizer()[0].to_str())


def common_start(one, other):
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return "".join(character for character, _ in pairs)


def in_pieces(text, size, schemas, streams=False):
    reader = ReplyReader(schemas, streams)
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    deltas = [delta for piece in pieces for delta in reader.push(piece, False)]
    return parts_of(deltas + reader.push("", True))


class Family:
    def __init__(self, source, tags_are_tokens=True):
        self.source = source
        self.template = ChatTemplate("m", {"default": source}, {"bos_token": "", "eos_token": "¶"})
        self.tokenizer = Tokenizer.from_str(plain_tokenizer())
        if tags_are_tokens:
            self.tokenizer.add_special_tokens(sorted(set(re.findall(SPECIAL, source))))
            self.tokenizer.add_tokens(sorted(set(re.findall(ADDED, source))))
        self.added = {t.content: n for n, t in self.tokenizer.get_added_tokens_decoder().items()}

    @functools.cached_property
    def lexicon(self):
        return Lexicon(pb.ModelInfo(tokenizer_json=self.tokenizer.to_str(), stop_tokens=[END]))

    def render(self, messages, **variables):
        return self.template.render(plain_messages(messages), variables)

    def encode(self, messages, **variables):
        codec = Codec(self.tokenizer.to_str(), self.tokenizer.get_vocab_size())
        return ChatEncoder(codec, self.template, None).encode(plain_messages(messages), variables)

    def encoded_text(self, messages, **variables):
        return self.tokenizer.decode(self.encode(messages, **variables), False)

    def written(self, calls, tools=TOOLS):
        """As the template writes them, with what ends the turn."""
        messages = conversation(calls)
        asked = self.render(messages[:1], tools=tools, add_generation_prompt=True)
        answered = self.render(messages[:2], tools=tools)
        return answered[len(common_start(asked, answered)) :]

    def matcher(self, tools=TOOLS, required=True, parallel=True, schema=None):
        habits = self.template.habits(tools)
        text = tool_grammar(tools, required, parallel, schema, habits, self.added)
        return LLMatcher(self.lexicon.tokenizer, from_lark(text), log_level=0)

    def accepts(self, text, **options):
        matcher, tokens = self.matcher(**options), self.tokenizer.encode(text).ids
        return all(self.lexicon.consume(matcher, t) for t in tokens) and matcher.is_accepting()

    def draw_valid_calls(self, tools, count):
        """Draws replies from the grammar, checks them, and returns the names that were called."""
        chance, names, schemas, fresh = (
            random.Random(0),
            set(),
            schemas_of(tools),
            self.matcher(tools),
        )
        size = self.tokenizer.get_vocab_size()
        closers = {END, *self.added.values(), *self.tokenizer.encode('"}],').ids}
        # Chance alone would never spell the tag that ends a string.
        after_value = self.template.habits(tools).form.parameter.partition("$VALUE")[2]
        ending = self.tokenizer.encode(after_value or '"').ids
        for _ in range(count):
            matcher, tokens = fresh.deep_copy(), []
            while tokens[-1:] != [END]:
                bits = np.frombuffer(self.lexicon.mask(matcher), "u1")
                allowed = np.flatnonzero(
                    np.unpackbits(bits, count=size, bitorder="little")
                ).tolist()
                weights = [5 if token in closers else 1 for token in allowed]
                drawn = chance.choices(allowed, weights)
                if chance.random() < 0.2 and matcher.validate_tokens(ending) == len(ending):
                    drawn = ending
                assert all(self.lexicon.consume(matcher, token) for token in drawn)
                tokens += drawn
            text = self.tokenizer.decode(tokens[:-1], False)
            _, content, calls = split_reply("", text, schemas)
            assert calls and not content, text
            for name, arguments in calls:
                jsonschema.validate(arguments, {"unevaluatedProperties": False} | schemas[name])
                names.add(name)
        return names
