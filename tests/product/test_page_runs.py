"""What the page shows of a run, against transformers."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from selenium.webdriver.common.keys import Keys

import reference
from browser import BOTH_WAYS, HEADER, MARKUP
from stack import serve, wait_until
from tartlet import Client

pytestmark = BOTH_WAYS
PROMPT = "the quick dog"
ALPHAS = """const canvas = document.getElementById("heat-map");
const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
return [canvas.height, [...data].filter((_, at) => at % 4 === 3)];"""


def number(after, text):
    return float(re.search(rf"{after}([\d.e-]+)", text.replace("\N{MINUS SIGN}", "-"))[1])


def shown(value):
    return pytest.approx(float(value), rel=0.01)


def test_beam_search_shows_its_winner_and_what_each_beam_scored(page, llama):
    page.choose("beam-search")
    page.fill(prompt=PROMPT, beams=3, max_tokens=5)
    page.run()
    beams = json.loads(page.text("#output"))
    prompt = reference.tokenizer(llama).encode(PROMPT)
    facts = page.texts(".facts")
    for rank, beam in enumerate(beams, 1):
        tokens = beam["tokens"]
        logprobs = reference.logprobs(llama, prompt + tokens)[len(prompt) - 1 :]
        (own,) = [each for each in facts if f"beam {rank} " in each]
        assert number("log p ", own) == shown(logprobs[range(len(tokens)), tokens].sum())
        assert number("score ", own) == shown(beam["score"]) and ("chosen" in own) == (rank == 1)
    assert page.text(".wins > .row .append") == PROMPT == page.text("#tree .append")
    path = page.text(".wins > .row .picked").replace("↵\u200b", "\n")
    assert len(page.all(".wins > .row .picked")) == len(beams[0]["tokens"])
    assert path.strip("\ufffd") == beams[0]["text"].strip("\ufffd")


def test_a_token_has_its_colour_and_its_alternatives(page, llama):
    page.paste(f"""{HEADER}async def main():
    return (await Context().append({PROMPT!r}).generate(12, ignore_eos=True)).tokens
""")
    page.run()
    tokenizer = reference.tokenizer(llama)
    prompt, tokens = tokenizer.encode(PROMPT), json.loads(page.text("#output"))
    logprobs = reference.logprobs(llama, prompt + tokens)[len(prompt) - 1 : -1]
    chances, entropies = logprobs.exp(), -(logprobs.exp() * logprobs)[:, :310].sum(1)

    def tints():
        classes = (token.get_attribute("class") for token in page.all("#tree .generate"))
        return pytest.approx([int(each[-1]) / 5 for each in classes], abs=0.11)

    assert (1 - chances[range(12), tokens]).tolist() == tints()
    page["#measure"].send_keys("e")
    assert ((entropies - entropies.min()) / (entropies.max() - entropies.min())).tolist() == tints()
    spans = page.all("#tree .generate")
    at = next(at for at in range(3, 12) if spans[at].size["width"])
    first, *alternatives = page.point_at(spans[at])
    assert number("entropy ", first) == shown(entropies[at])
    expected = chances[at, :310].topk(5).values * 100
    assert [number('" ', line) for line in alternatives] == list(map(shown, expected))
    assert ("entropy" in page.text("#spoken")) == page.by_keyboard


def test_what_a_hook_records_is_plotted(page):
    page.paste(f"""{HEADER}def watch(at):
    at.record(ramp=(at.index + 1) * Array([1.0, 2.0, 3.0]), square=at.index * at.index)
    at.record(whole=at.logits)
async def main():
    await Context(hooks=[Hook.logits(watch)]).append([40]).generate(4, ignore_eos=True)
""")
    page.run()
    assert page.texts("#records option") == ["ramp", "square"]
    rows, alphas = page.browser.execute_script(ALPHAS)
    expected = [255 * (row * at - 1) / 11 for row in (3, 2, 1) for at in (1, 2, 3, 4)]
    assert (rows, alphas) == (3, pytest.approx(expected, abs=1))
    page["#measure"].send_keys("s")
    points = [point.split(",") for point in page["#curve"].get_attribute("points").split()]
    assert [9 - 9 * float(y) for _, y in points[1:]] == pytest.approx([0, 1, 4, 9])
    spans = page.all("#tree .generate")
    at = next(at for at in (3, 2, 1) if spans[at].size["width"])
    lines = page.point_at(spans[at])
    assert lines[-2] == f"square: {at * at}" and "whole: too long" in lines[-1]


@pytest.mark.parametrize("name", ["hook", "logit-lens"])
def test_the_logit_lens_is_a_heat_map(page, name):
    page.choose(name)
    page.fill(prompt=PROMPT)
    page.run()
    assert page["#heat-map"].is_displayed() and page.browser.execute_script(ALPHAS)[0] == 2


def test_children_and_theirs_are_in_the_tree(page):
    page.paste(f"""{HEADER}SOURCE = '''from tartlet_sdk import *
async def main(source: str, words: list[str]):
    (await Context().append(words[0]).prefill()).annotate(score=len(words))
    if words[1:]:
        await (await spawn(Inferlet(source=source), source=source, words=words[1:])).result()
'''
async def main():
    await Context().append("the dog").prefill()
    words = [{MARKUP!r}, "a fox"]
    child = Inferlet(source=SOURCE, rights=["spawn"])
    await (await spawn(child, source=SOURCE, words=words)).result()
""")
    page.run()
    own, (title, text, (_, inner)) = page.tree()
    assert (own, text, inner) == (["the dog"], [MARKUP], ["a fox"]) and "child.py" in title
    assert page.texts(".mark") == ["score 2", "score 1"] and not page.all("main img")


def test_a_chat_goes_on_at_ctrl_enter_and_its_speed_leaves_out_the_wait(page):
    page.paste(f"""{HEADER}import time
async def main():
    began = time.monotonic()
    stream = Context().append([5]).stream(300, ignore_eos=True)  # It pauses while it is unread.
    await anext(stream)
    asked = time.monotonic()
    await receive()
    waited = time.monotonic() - asked
    async for _ in stream:
        pass
    return {{"9": await receive(), "1": 2.0, "whole": time.monotonic() - began, "waited": waited}}
""")
    page.run(until="waiting for a message")
    wait_until(lambda: "256 generated" in page.text("#usage"))
    time.sleep(1)
    page["#message"].send_keys("go", Keys.CONTROL, Keys.ENTER)
    wait_until(lambda: "300 generated" in page.text("#usage"))
    page["#message"].send_keys("on", Keys.CONTROL, Keys.ENTER)
    page.wait_for("done")
    result = page.text("#output .result")
    assert result.startswith('{\n  "9": "on",\n  "1": 2.0,')
    assert 300 / number("generated · ", page.text("#usage")) < json.loads(result)["whole"] - 0.99


def test_a_run_is_offered_as_code_that_works(page, client, tmp_path):
    def run_each(expected):
        page.use("#as-code")
        page["dialog[open]"]
        if page["#code-download"].is_displayed():
            page.use("#code-download")
            wait_until((tmp_path / "branches.py").exists)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        for name, program in ("curl", "sh"), ("python", sys.executable), ("command", "sh"):
            code = page[f"#as-{name}"].get_property("value")
            env = os.environ | {"PATH": path, "no_proxy": "*"}
            done = subprocess.run([program, "-c", code], cwd=tmp_path, env=env, capture_output=True)
            printed = done.stdout.decode()
            if name == "curl" and "/events" in code:
                printed = json.loads(printed.rpartition("data:")[2])["value"]
            elif name == "curl":
                printed = json.loads(printed[printed.rindex('{"id"') :])["result"]
            assert printed.strip().endswith(expected.strip()), (code, done.stderr)
        page.press(Keys.ESCAPE)

    downloads = {"behavior": "allow", "downloadPath": str(tmp_path)}
    page.browser.execute_cdp_cmd("Browser.setDownloadBehavior", downloads)
    page.paste("""async def main(text: str, seed: int, more: list, **others):
    return repr([text, seed, more, others])
""")
    page.press(Keys.ESCAPE, Keys.TAB)
    text = 'it\'s $(touch x) `y` "z" \\ é'
    page.fill(text=text, seed=2**64 - 1, more='[true, null, {"a": "null"}]')
    page["[name='**others']"].send_keys('{"class": 1, "a-b": 2}')
    page.run()
    run_each(repr([text, 2**64 - 1, [True, None, {"a": "null"}], {"class": 1, "a-b": 2}]))
    assert not (tmp_path / "x").exists()
    page.choose("best-of-n")
    page.fill(prompt=PROMPT, seed=1, max_tokens=6)
    page.run()
    run_each(client.run("best-of-n", prompt=PROMPT, seed=1, max_tokens=6))
    (tmp_path / "hear.py").write_text("""from tartlet_sdk import receive
async def main():
    return repr([await receive() for _ in range(3)])
""")
    client.upload(tmp_path / "hear.py")
    page.browser.refresh()
    page.choose("hear")
    page.run(until="waiting for a message")
    page["#message"].send_keys(text, Keys.ENTER, "-n", Keys.ENTER)
    page.use("#end-input")
    page.wait_for("done")
    run_each(repr([text, "-n", None]))
    client._ask("DELETE", "inferlets", "hear")


def test_it_says_when_the_daemon_hangs_restarts_or_drains(page, llama, tmp_path):
    def says(word):
        wait_until(lambda: word in page.text("#health"))

    with serve("--model", llama, "--data-dir", tmp_path) as (url, daemon), Client(url) as client:
        page.browser.get(url)
        page.paste(f"{HEADER}async def main():\n    await receive()\n")
        page.run(until="waiting for a message")
        if page.by_keyboard:  # These take long, so each way has half of them.
            backend = psutil.Process(client.status()["models"][0]["backend_pid"])
            backend.suspend()
            says("model hangs")
            backend.kill()
            says("model is restarting")
        else:
            daemon.send_signal(signal.SIGSTOP)
            try:
                says("daemon hangs")
            finally:
                daemon.send_signal(signal.SIGCONT)
        daemon.terminate()
        says("draining")
        page.use("#end-input")
        page.wait_for("done")
        says("doesn't answer")


def test_200_branches_and_20000_tokens_are_all_there_and_a_new_one_moves_no_other(page):
    page.paste(f"""{HEADER}async def main():
    root = Context().append([5])
    forks = [root.fork() for _ in range(200)]
    await asyncio.gather(*(
        fork.generate(100, sampler=Sampler(seed=n), ignore_eos=True) for n, fork in enumerate(forks)
    ))
    await receive()
    await forks[150].generate(1)
    forks[150].annotate(chosen=True)
""")
    page.run(until="waiting for a message")
    wait_until(lambda: len(page.texts("#tree .generate")) == 20_000)
    page.browser.execute_script("""window.changes = [];
        new MutationObserver((some) => changes.push(...some))
            .observe(document.getElementById("tree"), { subtree: true, childList: true })""")
    page.use("#end-input")
    page.wait_for("done")
    assert 0 < page.browser.execute_script("return changes.length") < 10
    assert page.text(".wins .wins .who").endswith("#152") and page[".chosen"].is_displayed()


def test_a_mark_at_each_of_a_thousand_tokens_leaves_the_newest_and_the_chosen(page):
    page.paste(f"""{HEADER}async def main():
    context = Context()
    for number in range(1000):
        context.append([40]).annotate(score=number, chosen=number == 7)
""")
    page.run()
    assert page.texts(".mark")[:2] == ["✓ chosen · score 7", "score 701"]
    assert "700 older marks left out" in page.text("#tree-note")


def test_the_winner_comes_into_view_below_long_branches(page):
    page.paste(f"""{HEADER}async def main():
    for number in range(12):
        Context().append("the quick dog " * 20).annotate(chosen=number == 10)
""")
    page.run()
    in_view = """const [done] = arguments;
        const box = (selector) => document.querySelector(selector).getBoundingClientRect();
        setTimeout(() => done(box(".chosen").bottom <= box("#tree-pane").bottom), 300)"""
    assert page.browser.execute_async_script(in_view)
