"""What llguidance does with added tokens, and with grammars that are too much for it."""

import json
import queue
import threading

import pytest

import tiny
from devices import start
from tartlet import TartletError
from tartlet.text import checker, grammar
from tartlet.text.calls.grammar import tool_grammar
from tartlet.text.template import ChatTemplate
from tartlet_backend.grammar import masks
from tartlet_backend.grammar.masks import Grammars, GrammarState
from tartlet_backend.loading.folder import ModelFolder
from tartlet_backend.loading.text import describe_text
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.scheduler import constraints
from toolbox import TOOLS

TOKENIZER, END = tiny.calling_tokenizer()[0], 2
GRAMMARS = Grammars(pb.ModelInfo(tokenizer_json=TOKENIZER.to_str(), stop_tokens=[END]))


def allowed(guide, tokens):
    bits = int.from_bytes(guide.mask(tokens), "little")
    return [token for token in range(TOKENIZER.get_vocab_size()) if bits >> token & 1]


def accepts(source, text):
    guide, tokens = GrammarState(GRAMMARS, source, 0, None), [*TOKENIZER.encode(text).ids, END]
    return all(token in allowed(guide, tokens[:at]) for at, token in enumerate(tokens))


@pytest.mark.parametrize(
    ("make", "source"),
    [
        (grammar.from_choice, ["<think>so</think>"]),
        (grammar.from_regex, "<think>[a-z]*</think>"),
        (grammar.from_regex, ".*"),
        (grammar.from_lark, 'start: <think> "so" </think>'),
        (grammar.from_lark, "start: <think> /.*/ </think>"),
    ],
)
def test_an_added_token_fits_its_text_and_its_name(make, source):
    assert accepts(make(source), "<think>so</think>")
    assert not accepts(make(source), "<think>so<|im_start|></think>")


def test_the_forced_spelling_of_a_special_token_stays_text():
    text = "a<|im_start|>b<|im_end|>"
    guide, tokens = GrammarState(GRAMMARS, grammar.from_choice([text]), 0, None), []
    while (token := allowed(guide, tokens)[0]) != END:
        tokens.append(token)
    assert TOKENIZER.decode(tokens, skip_special_tokens=True) == text


def test_a_tag_in_free_text_still_opens_a_call():
    added = {t.content: n for n, t in TOKENIZER.get_added_tokens_decoder().items()}
    habits = ChatTemplate("m", {"default": tiny.CALLING["hermes"]}, {}).habits(TOOLS)
    source = grammar.from_lark(tool_grammar(TOOLS, False, True, None, habits, added))
    assert accepts(source, "<think>so</think>sunny") and not accepts(source, "so<tool_call>sunny")


def test_a_choice_may_have_thousands_of_options():
    source = grammar.from_choice(["", *map(str, range(5000))])
    assert [accepts(source, text) for text in ("", "49", "4999", "5000")] == [1, 1, 1, 0]


def test_a_schemas_pattern_is_not_read_as_pythons():
    source = grammar.from_schema(json.dumps({"type": "string", "pattern": r"^\p{L}+$"}))
    assert accepts(source, '"é"') and not accepts(source, '"1"')


@pytest.mark.parametrize(
    "schema",
    [
        r'{"const": "\ud800"}',
        f'{{"const": {"[" * 200}{"]" * 200}}}',
        f'{{"pattern": "a{{{9**30}}}"}}',
    ],
    ids=["surrogate", "deep", "repeat"],
)
def test_a_schema_that_a_library_raises_on_is_refused(schema):
    with pytest.raises(TartletError, match="the schema can't be"):
        grammar.from_schema(schema)


def test_a_grammar_that_overflows_the_stack_is_refused():
    chain = "".join(f'A{n}: "a" A{n + 1}\n' for n in range(30_000))
    with pytest.raises(TartletError, match="chain of rules"):
        grammar.from_lark(f'start: A0\n{chain}A30000: "b"')
    assert accepts(grammar.from_regex("a"), "a")


def test_a_slow_grammar_is_refused_and_charged(monkeypatch):
    monkeypatch.setattr(checker, "SECONDS", 0.001)
    with pytest.raises(TartletError, match=r"over 0\.001 seconds"):
        grammar.from_choice([f"option {n}" for n in range(100_000)])
    monkeypatch.setattr(checker.time, "thread_time", lambda: 0)
    assert checker.thread_time() >= 0.001


@pytest.fixture
def driver(llama):
    driver = start(llama, "torch")
    driver.connection._grammars = Grammars(describe_text(ModelFolder(llama)))
    yield driver
    driver.close()


def test_others_go_on_while_a_grammar_compiles(driver):
    compiler, go, woken = driver.connection._grammars, threading.Event(), threading.Event()
    compiler.post = lambda settle: woken.set()
    compiler._thread.submit(go.wait, 60)
    held = driver.generate(driver.create([5]), 2, grammar=grammar.from_regex("a+"))
    driver.finish(driver.generate(driver.create([6]), 3))
    assert not driver.results[held].tokens
    go.set()
    assert woken.wait(60) and len(driver.finish(held)[0].tokens) == 2


def test_a_tenant_pays_for_its_grammars_and_cannot_fill_the_queue_for_compiling(driver):
    compiler, go, posted = driver.connection._grammars, threading.Event(), queue.SimpleQueue()
    compiler.post = posted.put
    compiler._thread.submit(go.wait, 60)
    for number in range(9):
        driver.generate(driver.create([5]), 2, grammar=grammar.from_regex(f"a{{{number + 5}}}"))
    other = driver.open_run(tenant="other")
    request = driver.generate(driver.create([5], run=other), 1, grammar=grammar.from_regex("b+"))
    driver.step()
    go.set()
    for _ in range(3):
        posted.get(timeout=60)()
    assert len(driver.engine.scheduler.debts.bill) == 2
    for _ in range(4):
        driver.step()
    assert driver.results[request].done


def test_a_tenant_with_slow_masks_gets_one_of_them_in_a_step(driver, monkeypatch):
    monkeypatch.setattr(constraints, "SECONDS_PER_STEP", 0)
    source, other = grammar.from_regex("[a-z]{9}"), driver.open_run(tenant="other")
    ids = [driver.generate(driver.create([5]), 2, grammar=source) for _ in range(3)]
    ids.append(driver.generate(driver.create([5], run=other), 2, grammar=source))
    driver.engine.overlap = False
    driver.step()
    assert [len(driver.results[id].tokens) for id in ids] == [1, 0, 0, 1]
    assert len({tuple(result.tokens) for result in driver.finish(*ids)}) == 1


def test_the_same_holds_for_masks_that_are_made_after_the_launch(driver, monkeypatch):
    source, sampler = grammar.from_regex("[a-z]{30}"), {"shaping": {"frequency_penalty": 0.5}}
    (alone,) = driver.finish(driver.generate(driver.create([5]), 9, sampler, grammar=source))
    ids = [driver.generate(driver.create([5]), 9, sampler, grammar=source) for _ in range(3)]
    driver.step()
    monkeypatch.setattr(constraints, "SECONDS_PER_STEP", 0)
    driver.step()
    driver.step()
    assert [len(driver.results[id].tokens) for id in ids] == [2, 1, 1]
    assert [result.tokens for result in driver.finish(*ids)] == [alone.tokens] * 3


def test_masks_past_the_limit_fail_only_their_request(driver, monkeypatch):
    monkeypatch.setattr(masks, "MOST_SECONDS", -1)
    slow = driver.generate(driver.create([5]), 2, grammar=grammar.from_regex("a+"))
    failed, fine = driver.finish(slow, driver.generate(driver.create([6]), 3))
    assert failed.error.kind == "limit-exceeded" and len(fine.tokens) == 3
