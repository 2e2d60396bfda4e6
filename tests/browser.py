"""Headless Chromium on the daemon's page."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from stack import wait_until

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1360,900",
]
BOTH_WAYS = pytest.mark.parametrize("way", [("light", "mouse"), ("dark", "keyboard")], ids="-".join)
HEADER = "import asyncio\nfrom tartlet_sdk import *\n"
MARKUP = '<img src=x onerror="document.title=1"></span><script>document.title=1</script>&amp;'
# Each branch as its text, with what was taken back in brackets, and then its children.
READ_TREE = """
const text = (part) => (part.className === "gone" ? `[${part.textContent}]` : part.textContent);
const read = (list) => [...list.children].map((item) => [
  [...item.querySelector(".text").childNodes].map(text).join("").replaceAll("][", ""),
  ...read(item.lastChild),
]);
return read(document.getElementById("tree"));
"""
# The text that is below WCAG's ratio of 4.5, on all the backgrounds behind it.
READ_FAINT = """
const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
const luminance = (colours) => {
  for (pen.fillStyle of colours) pen.fillRect(0, 0, 1, 1);
  const pixel = [...pen.getImageData(0, 0, 1, 1).data];
  const linear = pixel.map((n) => ((n / 255 + 0.055) / 1.055) ** 2.4);
  return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05;
};
const behind = (e) => (e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : []);
const hasText = (e) => [...e.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
const kinds = new Map([...document.querySelectorAll("body :not(option, :disabled)")]
  .filter((e) => hasText(e) && e.checkVisibility())
  .map((e) => [`${e.tagName}.${e.className} in #${e.closest("[id]")?.id}`, e]));
return [...kinds].filter(([_, e]) => {
  const ratio = luminance(behind(e)) / luminance([...behind(e), getComputedStyle(e).color]);
  return Math.max(ratio, 1 / ratio) < 4.5;
}).map(([kind]) => kind);
"""


@contextmanager
def chromium():
    binary = shutil.which("chromium") or shutil.which("chromium-browser")
    if not binary or not (driver := shutil.which("chromedriver")):
        pytest.skip("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Page:
    def __init__(self, browser, url, by_keyboard=False):
        self.browser = browser
        self.by_keyboard = by_keyboard
        browser.get(url)

    def __getitem__(self, selector):
        return wait_until(lambda: self.all(selector))[0]

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.browser.execute_script(script, selector)

    def text(self, selector):
        return "".join(self.texts(selector))

    def tree(self):
        return self.browser.execute_script(READ_TREE)

    def faint_text(self):
        return self.browser.execute_script(READ_FAINT)

    def use(self, selector):
        """A button."""
        button = wait_until(lambda: [e for e in self.all(selector) if e.is_displayed()])[0]
        button.send_keys(Keys.ENTER) if self.by_keyboard else button.click()

    def fill(self, **arguments):
        for name, value in arguments.items():
            self[f"[name={name}]"].send_keys(str(value))

    def point_at(self, token):
        """Gives the lines of the box that shows."""
        if self.by_keyboard:
            place = """const [token] = arguments;
                return [[...document.querySelectorAll(".row")].indexOf(token.closest(".row")),
                        [...token.parentNode.querySelectorAll("span")].indexOf(token)]"""
            row, column = self.browser.execute_script(place, token)
            keys = Keys.UP * len(self.all(".row")), Keys.DOWN * row, Keys.RIGHT * column
            self["#tree-pane"].send_keys(*keys)
        else:
            self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", token)
            self.browser.execute_async_script("requestAnimationFrame(arguments[0])")
            ActionChains(self.browser, 0).move_to_element(token).perform()
        return wait_until(lambda: self.texts("#tip > *"))

    def source(self):
        return self["#source"].get_property("value")

    def press(self, *keys):
        self.browser.switch_to.active_element.send_keys(*keys)

    def focus(self):
        active = self.browser.switch_to.active_element
        return active.get_attribute("id") or active.get_attribute("name")

    def paste(self, source):
        wait_until(self.source)
        self["#source"].click()
        self.press(Keys.CONTROL, "a")
        self.browser.execute_cdp_cmd("Input.insertText", {"text": source})

    def choose(self, name):
        before = wait_until(self.source)
        self[f"#choice [value$=':{name}']"].click()
        wait_until(lambda: self.source() != before)

    def run(self, until="done"):
        wait_until(self.source)
        self.use("#run")
        self.wait_for(until)

    def wait_for(self, state):
        wait_until(lambda: self.text("#state") in (state, "failed"))
        assert self.text("#state") == state, self.text("#problem")

    def scheme(self, name):
        features = [{"name": "prefers-color-scheme", "value": name}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def complaints(self):
        """Script errors and breaches of the policy. Refused requests are the page's to show."""
        log = self.browser.get_log("browser")
        return [e for e in log if e["level"] == "SEVERE" and e["source"] != "network"]
