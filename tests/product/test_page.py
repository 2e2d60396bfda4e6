"""The page at the daemon's root, in headless Chromium."""

import httpx
import pytest
from selenium.webdriver.common.keys import Keys

from browser import HEADER, MARKUP
from stack import ROOT, pages, wait_until


def test_the_examples_run_and_nothing_comes_from_outside(page, client):
    page["[name=width]"].send_keys("3")
    page["[name=depth]"].send_keys("2", Keys.ENTER)
    page.wait_for("done")
    ((root, *branches),) = page.tree()
    assert root.startswith("Once upon a time") and len(branches) == 3
    assert page.text("#output").count("Once upon a time") == 3
    page.choose("answer")
    page.fill(max_tokens=6)
    page.run()
    assert page.text("#output") == client.run("chat", prompt="Why is the sky blue?", max_tokens=6)
    loaded = page.browser.execute_script("return performance.getEntriesByType('resource')")
    assert loaded and all(entry["name"].startswith(client.url) for entry in loaded)
    assert "default-src 'none'" in httpx.get(client.url).headers["Content-Security-Policy"]


def test_the_tree_and_the_meters_are_live(page, client):
    page.paste(f"""{HEADER}async def main():
    root = Context().append("the quick")
    left, right = root.fork().append(" brown dog"), root.fork().append(" lazy")
    await asyncio.gather(left.prefill(), right.prefill())
    await receive()
    await left.truncate(len(left) - len(left.encode(" dog"))).append(" fox").prefill()
    twigs = [await right.fork().append(word).prefill() for word in (" dog", " sun")]
    await root.fork().truncate(len(root.encode("the"))).append(" answer").prefill()
    await receive()
    while True:
        await Context().append([5]).generate(50, ignore_eos=True)
        await asyncio.sleep(0.05)
""")
    page.run(until="waiting for a message")
    wait_until(lambda: page.tree() == [["the quick", [" brown dog"], [" lazy"]]])
    wait_until(lambda: len(page.all(".row.open")) == 3)
    in_use = pages(client)["in_use"]
    assert in_use
    wait_until(lambda: f"{pages(client)['total']:,} pages: {in_use} in use" in page.text("#pages"))

    page.press("go", Keys.ENTER)
    quick = [" quick", [" brown[ dog] fox"], [" lazy", [" dog"], [" sun"]]]
    wait_until(lambda: page.tree() == [["the", quick, [" answer"]]])
    page["#tree-pane"].send_keys(Keys.DOWN, Keys.DOWN, Keys.SPACE)
    assert page.tree() == [["the", [" quick"], [" answer"]]]

    wait_until(lambda: page.text("#speed") == "0 tokens/s")
    page["#end-input"].click()
    wait_until(lambda: page.text("#speed") != "0 tokens/s" and page.all("#tree .generate"))
    page.run(until="stopped")
    assert pages(client)["in_use"] == 0 and not page.all(".row.open") and not page.text("#problem")


def test_leaving_the_page_ends_its_run(page, client):
    page.paste(f"""{HEADER}async def main():
    context = await Context().append("the quick").prefill()
    await receive()
""")
    page.run(until="waiting for a message")
    assert pages(client)["in_use"]
    page.browser.get(f"{client.url}/health")
    wait_until(lambda: not pages(client)["in_use"], seconds=10)
    page.browser.back()  # For the checks that end each test.


def test_large_trees_and_outputs_are_cut_to_their_newest_part(page):
    page.paste(f"""{HEADER}async def main():
    root = Context().append([40] * 500)
    for number in range(330):
        root.fork().append(f" {{number}}").fork()
    for number in range(300):
        emit(f"{{number:999}}\\n")
""")
    page.run()
    wait_until(lambda: page.tree()[0][1:] == [[f" {number}"] for number in range(30, 330)])
    root = page.tree()[0][0]
    assert "30 older ends left out" in page.text("#tree-note") and "352 more tokens" in root
    page["#tree .link"].click()
    assert len(page.tree()[0][0]) == 500
    assert page.text("#output").split() == [str(number) for number in range(100, 300)]
    assert page.all("#output [data-cut]")


def test_guest_text_stays_text(page):
    page.paste(f"""{HEADER}from typing import Annotated, Literal
TEXT = {MARKUP!r}
async def main(a: Annotated[str, TEXT] = TEXT, b: Literal[TEXT] = TEXT):
    (await Context().append(TEXT).prefill()).annotate(label=TEXT)
    emit(TEXT), print(TEXT), emit([TEXT])
    raise ValueError(TEXT)
""")
    page.run(until="failed")
    for place in (
        ".text",
        ".mark",
        "#output .output",
        "#output .log",
        "#problem",
        "#arguments",
        "#lines",
    ):
        assert MARKUP in page.text(place), place
    assert page.browser.title == "Tartlet" and not page.all("main img, main script")


@pytest.mark.parametrize(
    ("statement", "words"), [("return 1 / 0", "ZeroDivisionError"), ("return )", "SyntaxError")]
)
def test_an_error_leads_to_its_line(page, statement, words):
    page.paste(source := f"async def main():\n    pass\n    {statement}\n")
    page.press(Keys.CONTROL, Keys.ENTER)
    page.wait_for("failed")
    assert words in page.text("#problem") and page.text(".wrong").strip() == statement
    page["#problem .link"].click()
    assert page.focus() == "source" and words in page.text("#problem")
    assert page["#source"].get_property("selectionStart") == source.index(f"    {statement}")
    page.press(Keys.RIGHT, Keys.TAB)
    assert page.source() == source and page.focus() != "source"
    page.choose("answer")
    assert not page.all(".wrong") and not page.text("#problem")


def test_fields_give_typed_arguments(page):
    page.paste("""from typing import Literal
async def main(text: str, seed: int | None = None, loud: bool = False, words: list[str] = [],
               mode: Literal["a", 2] = "a", scale: float = 0.5, **others):
    return [repr(list(locals().values())), seed]
""")
    page.run(until="failed")
    assert "needs the argument text" in page.text("#problem") and page.focus() == "text"
    page.press("12", Keys.TAB, "1.5")
    page.run(until="failed")
    assert "seed must be a whole number" in page.text("#problem") and page.focus() == "seed"
    seed = 2**64 - 1
    page.press(Keys.BACKSPACE * 3, str(seed), Keys.TAB, "t", Keys.TAB, '["x"]', Keys.TAB, "2")
    page.fill(scale=".7")
    page["[name='**others']"].send_keys('{"k": 1}')
    page.run()
    assert repr(["12", seed, True, ["x"], 2, 0.7, {"k": 1}]) in page.text("#output")
    assert page.text("#output").count(str(seed)) == 2


def test_a_library_inferlet_is_edited_kept_and_discarded(page, client, thinker):
    original = (ROOT / "inferlets/library/chat.py").read_text()
    page.choose("chat")
    wait_until(lambda: page.source() == original)
    page.paste(edited := original.replace('emit("\\n")', 'emit("<over>")'))
    page.browser.refresh()
    wait_until(lambda: page.source() == edited)
    page[f"#model [value='{thinker}']"].click()
    page["[name=max_tokens]"].send_keys("4")
    page.run(until="waiting for a message")
    page.press("hello", Keys.ENTER)
    expected = client.options(model=str(thinker)).run("chat", prompt="hello", max_tokens=4)
    wait_until(lambda: page.text("#output .output") == f"{expected}<over>")
    page["#end-input"].click()
    page.wait_for("done")
    page["#discard"].click()
    wait_until(lambda: page.source() == original and not page.all("#drafts option"))
    page.press(Keys.CONTROL, "z")
    assert page.source() == edited and page.all("#drafts option")


def test_an_upload_of_several_files_runs_but_is_not_edited(page, client, tmp_path):
    (tmp_path / "main.py").write_text("from part import main")
    (tmp_path / "part.py").write_text("async def main(): return 'whole'")
    client.upload(tmp_path, "folder")
    page.browser.refresh()
    page.choose("folder")
    page.run()
    client._ask("DELETE", "inferlets", "folder")
    assert "one Python file" in page.text("#notice")
    assert page.text("#output") == "whole" and page["#source"].get_property("readOnly")


def test_the_keyboard_alone_will_do(page):
    page["[name=prompt]"], page["#model option"]
    order = []
    for _ in range(11):
        page.press(Keys.TAB)
        order.append(page.focus())
    buttons = ["new", "save", "download", "run"]
    assert order == ["model", "", "choice", *buttons, "source", "prompt", "depth", "width"]
    page["#source"].send_keys(Keys.CONTROL, "a")
    page.press("async def main(n: int = 1):", Keys.ENTER, Keys.TAB, "return n + 1")
    assert page.source() == "async def main(n: int = 1):\n        return n + 1"
    page.press(Keys.SHIFT, Keys.TAB)
    assert page.source() == "async def main(n: int = 1):\n    return n + 1"
    page.press(Keys.ESCAPE, Keys.TAB)
    page["[name=n]"].send_keys("41", Keys.CONTROL, Keys.ENTER)
    page.wait_for("done")
    assert page.text("#output") == "42"
