"""The status page, in a real browser."""

import shutil

import pytest
import trio
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from killcord.testing import ScriptedBackend
from killcord_server.http.access import Access
from support.browser import open_browser
from support.engines import load
from support.serving import serving

HOSTILE = "<img src=x onerror=\"document.title='run'\"><b>bold</b> "
RED_PIXELS = """
const canvas = document.getElementById("timeline");
const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
return data.filter((value, at) => at % 4 === 0 && value === 0xe5 && data[at + 1] === 0x48).length;
"""


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromedriver"):
        pytest.skip("chromium and chromedriver are not installed")
    with open_browser() as driver:
        yield driver


@pytest.mark.parametrize("key", [None, "secret"])
async def test_stop_frees_the_slot_and_what_the_model_says_stays_text(browser, key):
    def text_of(name):
        return browser.find_element(By.ID, name).text

    def wait(condition):
        WebDriverWait(browser, 20, 0.05).until(lambda _: condition())

    def use_the_page(url):
        browser.get(url.replace("://", f"://user:{key}@") if key else url)
        wait(lambda: (text_of("health"), text_of("running")) == ("healthy", "0"))
        assert browser.execute_script(RED_PIXELS) == 0
        browser.find_element(By.ID, "question").send_keys(HOSTILE + "\n")
        wait(lambda: text_of("running") == "1" and text_of("transcript").count("<b>bold</b>") > 2)
        browser.find_element(By.ID, "stop").click()
        wait(lambda: text_of("running") == "0" and browser.execute_script(RED_PIXELS) > 0)
        assert text_of("transcript").endswith("Stopped.")
        assert (browser.title, browser.find_elements(By.CSS_SELECTOR, "img, b")) == ("Killcord", [])
        fetched = browser.execute_script(
            "return performance.getEntriesByType('resource').map(one => one.name)"
        )
        assert all(name.startswith(url) for name in fetched)
        browser.get("about:blank")

    backend = ScriptedBackend([HOSTILE, *map(str, range(200))] * 40, step_seconds=0.005)
    async with serving(backend, access=Access(keys=[key] if key else [])) as server:
        await trio.to_thread.run_sync(use_the_page, server.url)
        assert (load(server.engine), server.engine.status().totals.cancelled) == ((0, 0), 1)
