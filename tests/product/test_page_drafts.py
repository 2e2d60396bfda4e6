"""How the page keeps a user's work, and keeps it from other tenants."""

import json

import pytest
from selenium.webdriver.common.keys import Keys

from browser import BOTH_WAYS
from stack import serve, wait_until
from tartlet import Client
from tartlet.daemon.auth.key_file import KeyFile

pytestmark = BOTH_WAYS


def program(word):
    return f"async def main(note: str = ''):\n    return {word!r} + note\n"


def upload(client, folder, word):
    (folder / "mine.py").write_text(program(word))
    client.upload(folder / "mine.py")


def shows(page, source):
    wait_until(lambda: page.source() == source)


def notices(page, text):
    """When the user comes back to the window."""
    page.browser.execute_script("dispatchEvent(new Event('focus'))")
    wait_until(lambda: page.text("#notice") == text)


def kept(page):
    return str(page.browser.execute_script("return [{...localStorage}, {...sessionStorage}]"))


@pytest.fixture(scope="module")
def keyed(own_settings, llama, tmp_path_factory):
    keys = KeyFile(folder := tmp_path_factory.mktemp("keyed"))
    keys.create("other")
    with serve("--model", llama, "--data-dir", folder) as (url, _):
        yield url, keys


def test_nothing_of_a_tenants_is_left_for_the_next(page, keyed, tmp_path):
    def give(key):
        page["dialog[open] input"].send_keys(key, Keys.ENTER)

    def everything():
        values = "[...document.querySelectorAll('textarea, input')].map((e) => e.value)"
        return page.browser.execute_script(f"return document.body.textContent + {values}")

    url, keys = keyed
    (ada_id, ada), (_, bob), (_, ada_again) = map(keys.create, ("ada", "bob", "ada"))
    with Client(url, ada) as client:
        upload(client, tmp_path, "uploaded")
    page.browser.get(url)
    page["dialog[open]"]
    page.browser.execute_script("localStorage['draft example:branches'] = 'unowned'")
    page.press(Keys.ESCAPE)
    wait_until(lambda: "needs a key" in page.text("#health"))
    page.use("#key-button")
    give("wrong")
    wait_until(lambda: "refused" in page.text("dialog[open]"))
    give(ada)
    page["#upload option"]
    page.paste(program("secret"))
    page.press(Keys.ESCAPE, Keys.TAB)
    page.fill(note="secret too")
    page.run()
    page.use("#as-code")
    page["dialog[open]"]
    assert ada not in everything() and "$TARTLET_API_KEY" in everything()
    page.press(Keys.ESCAPE)
    assert page.text("#key-button") == "Tenant: ada" and page.text("#output") == "secretsecret too"

    keys.revoke(ada_id)
    wait_until(lambda: "refused" in page.text("dialog[open]"))
    assert "secret" not in everything()
    give(bob)
    page["[name=depth]"]
    page["#source"].send_keys(Keys.CONTROL, "z", "z")
    assert page.text("#key-button") == "Tenant: bob" and not page.all("#upload *, #drafts *")
    assert "secret" not in everything() and "unowned" not in everything()

    page.use("#key-button")
    give(ada_again)
    shows(page, program("secret"))
    assert page["[name=note]"].get_property("value") == "secret too"
    page.use("#key-button")
    assert page.text("#forget") == "Forget the key and 1 draft"
    page.use("#forget")
    page["dialog[open] #forget[hidden]"]
    wait_until(lambda: "needs a key" in page.text("#health"))
    assert not any(each in kept(page) + everything() for each in ("secret", ada_again))
    page.browser.execute_script("localStorage.clear()")


def test_a_draft_of_the_first_release_opens_on_a_daemon_without_keys(page):
    wait_until(page.source)
    script = """localStorage.clear(); sessionStorage.clear();
        Object.assign(localStorage, { choice: "name:chat", "draft name:chat": arguments[0] })"""
    page.browser.execute_script(script, program("old"))
    page.browser.refresh()
    shows(page, program("old"))
    page.run()
    assert page.text("#output") == "old" and page.text("#drafts").startswith("chat.py")


def test_a_draft_of_format_1_opens(page):
    wait_until(page.source)
    draft = {"format": 1, "filename": "a.py", "source": program("one"), "time": 1798800000000}
    items = {"draft:1-2": draft, "arguments draft:1-2": [["note", "!"]], "choice": "draft:1-2"}
    items = {f'tenant "default" {name}': json.dumps(value) for name, value in items.items()}
    script = "sessionStorage.clear(); Object.assign(localStorage, arguments[0])"
    page.browser.execute_script(script, items)
    page.browser.refresh()
    page.run()
    assert page.text("#output") == "one!"


def test_what_is_shown_is_what_runs_after_an_upload_is_replaced(page, client, tmp_path):
    upload(client, tmp_path, "first")
    page.browser.refresh()
    page.choose("mine")
    upload(client, tmp_path, "second")
    page.run()
    assert (page.source(), page.text("#output")) == (program("first"), "first")
    assert "replaced" in page.text("#notice")
    client._ask("DELETE", "inferlets", "mine")
    notices(page, removed := "This version of mine has been removed. Download it to keep it.")
    upload(client, tmp_path, "first")
    notices(page, "")
    assert page["#choice"].get_property("value") == "name:mine"
    client._ask("DELETE", "inferlets", "mine")
    upload(client, tmp_path, "second")
    page.run()
    assert (page.text("#output"), page.text("#notice")) == ("first", f"{removed} Open the new one")
    page.use("#notice button")
    shows(page, program("second"))
    page.run()
    assert page.text("#output") == "second" and not page.text("#notice")
    upload(client, tmp_path, "third")
    page.use("#as-code")
    page["dialog[open]"]
    assert client.run(page["#as-command"].get_property("value").split()[-1]) == "second"
    client._ask("DELETE", "inferlets", "mine")


def test_two_tabs_keep_both_their_edits(page, client):
    browser = page.browser
    first = browser.current_window_handle
    page.paste(program("one"))
    browser.switch_to.new_window("tab")
    browser.get(client.url)
    shows(page, program("one"))
    page.paste(program("two"))
    wait_until(lambda: len(page.all("#drafts option")) == 2)
    browser.refresh()
    shows(page, program("two"))
    browser.close()
    browser.switch_to.window(first)
    browser.refresh()
    shows(page, program("one"))


def test_edits_after_a_failed_open_are_kept(page, client, tmp_path):
    upload(client, tmp_path, "gone")
    page.browser.refresh()
    option = page["#upload [value='name:mine']"]
    before = wait_until(page.source)
    page["[name=depth]"]
    client._ask("DELETE", "inferlets", "mine")
    option.click()
    wait_until(lambda: "no inferlet" in page.text("#problem"))
    assert (page.source(), page["#choice"].get_property("value")) == (before, "example:branches")
    page.paste(program("kept"))
    page.browser.refresh()
    shows(page, program("kept"))


def test_a_new_one_is_downloaded_and_saved_as_an_upload(page, client, tmp_path):
    downloads = {"behavior": "allow", "downloadPath": str(tmp_path)}
    page.browser.execute_cdp_cmd("Browser.setDownloadBehavior", downloads)
    page["[name=depth]"]
    page.use("#new")
    wait_until(lambda: page.text("#drafts").startswith("untitled.py"))
    page.paste(source := "# It has no [tool.tartlet] table.\n" + program("né"))
    page.use("#download")
    wait_until(lambda: (file := tmp_path / "untitled.py").exists() and file.read_text() == source)

    def save_as(name):
        page.use("#save")
        page["dialog[open] input"].send_keys(Keys.CONTROL, "a")
        page.press("chat")
        assert "library" in page.text("#save-note")
        page.press(Keys.BACKSPACE * 4, name, Keys.ENTER)

    save_as("no good")
    wait_until(lambda: "name" in page.text("#problem"))
    assert page.source() == source and page.all("#drafts option")
    save_as("saved")
    wait_until(lambda: not page.all("#drafts option"))
    assert page["#choice"].get_property("value") == "name:saved" and client.run("saved") == "né"
    client._ask("DELETE", "inferlets", "saved")
    assert not page["#source"].get_property("readOnly") and page["#download"].is_enabled()


def test_arguments_stay_with_their_inferlet(page):
    def prompt():
        return page["[name=prompt]"].get_property("value")

    page.fill(prompt="a story")
    page.choose("answer")
    assert prompt() == ""
    page.fill(prompt="a question")
    page.browser.refresh()
    assert prompt() == "a question"
    page.choose("branches")
    assert prompt() == "a story"


def test_an_edit_while_a_saved_upload_opens_is_kept(page, client):
    page.paste(program("saved"))
    page.browser.execute_script("""const send = fetch;
        const held = () => new Promise((resolve) => (window.release = resolve));
        window.fetch = (path, options) =>
            path.endsWith("/source")
                ? held().then(() => send(path, options))
                : send(path, options);""")
    page.use("#save")
    page["dialog[open] input"].send_keys(Keys.ENTER)
    wait_until(lambda: page.browser.execute_script("return 'release' in window"))
    page.paste(program("later"))
    page.browser.execute_script("release()")
    page.run()
    client._ask("DELETE", "inferlets", "branches")
    assert page.text("#output") == "later" and "later" in kept(page)


def test_a_bundle_runs_but_cannot_be_saved_without_its_files(page, client, tmp_path):
    (tmp_path / "word.txt").write_text("bundled")
    (tmp_path / "reader.py").write_text(
        '# /// script\n# [tool.tartlet]\n# files = ["word.txt"]\n# ///\n'
        'async def main():\n    return open("word.txt").read()\n'
    )
    client.upload(tmp_path / "reader.py")
    page.browser.refresh()
    page.choose("reader")
    page.run()
    client._ask("DELETE", "inferlets", "reader")
    assert page.text("#output") == "bundled" and not page["#save"].is_enabled()
    assert page["#source"].get_property("readOnly")
    notices(page, "This version of reader has been removed.")
