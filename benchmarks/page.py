"""How smoothly the page draws a run of 200 branches and 20,000 tokens, and its trace's cost.

It needs Chromium, as the tests do.
"""

import statistics
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from selenium.webdriver.common.keys import Keys

import random_model
from harness import daemon, median_ratio, parse_options, report, seconds
from scale import TINY

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from browser import Page, chromium

SEARCH = """import asyncio
from tartlet_sdk import Context, Sampler
async def main():
    root = Context().append([5])
    await asyncio.gather(*(
        root.fork().generate(100, sampler=Sampler(seed=n), ignore_eos=True) for n in range(200)
    ))
"""
# The ms between frames, which is the longest that input can wait for its effect to show.
WATCH = """window.gaps = [];
let last = performance.now();
(function note() {
  gaps.push(-last + (last = performance.now()));
  requestAnimationFrame(note);
})();"""


def gaps(what: str, page: Page) -> dict[str, object]:
    page.browser.execute_async_script("setTimeout(arguments[0], 100)")
    found = page.browser.execute_script("return gaps.splice(0)")
    figures = {"seconds": sum(found) / 1000, "median": statistics.median(found)}
    return {"what": f"ms between frames, {what}"} | figures | {"worst": float(max(found))}


def responsiveness() -> list[dict[str, object]]:
    """A tiny model, so that tokens come as fast as they can."""
    with TemporaryDirectory() as folder:
        random_model.make(TINY, Path(folder), "cpu")
        with daemon(folder, keyless=True, threads=1) as client, chromium() as browser:
            page = Page(browser, client.url)
            page.paste(SEARCH)
            browser.execute_script(WATCH)
            page.run()
            browser.execute_async_script("setTimeout(arguments[0], 1500)")  # It catches up.
            rows = [gaps("during the run", page)]
            if (shown := len(page.texts("#tree .generate"))) != 20_000:
                raise SystemExit(f"the page shows {shown:,} tokens")
            page["#tree-pane"].send_keys(Keys.DOWN)
            for key in [Keys.DOWN, Keys.RIGHT] * 25:
                page.press(key)
            rows.append(gaps("moving by keys", page))
            for key in "ep":
                page["#measure"].send_keys(key)
                page.browser.execute_async_script("setTimeout(arguments[0], 1200)")
            return [*rows, gaps("changing the colours", page)]


def trace_cost(model: str, repeats: int) -> dict[str, object]:
    with daemon(model) as client:

        def timed(trace: object) -> float:
            run = client.options(trace=trace).run
            return seconds(partial(run, "best-of-n", prompt="Tell a story.", n=16, max_tokens=32))

        times, ratio = median_ratio(partial(timed, False), partial(timed, "tokens"), repeats)
    return {"what": "s for best-of-16", "plain": times[0], "traced": times[1], "ratio": ratio}


if __name__ == "__main__":
    options = parse_options(__doc__)
    report([*responsiveness(), trace_cost(options.model, options.repeats)], options.json)
