import pytest

from browser import Page, chromium


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def way():
    return "light", "mouse"


@pytest.fixture
def page(browser, client, way):
    """Whatever a test leaves on it must be readable."""
    page = Page(browser, client.url, by_keyboard=way[1] == "keyboard")
    page.scheme(way[0])
    yield page
    faint = page.faint_text()
    ground = page["body"].value_of_css_property("background-color")
    browser.get(f"{client.url}/health")
    browser.execute_script("localStorage.clear(); sessionStorage.clear()")
    assert page.complaints() == [] and faint == []
    assert (int(ground[5:].split(",")[0]) < 128) == (way[0] == "dark")
