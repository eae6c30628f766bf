"""One small interface to a tab of Chromium or of Firefox. Selectors are plain CSS.

Playwright drives Chromium. It cannot drive the Firefox that people use, so Mozilla's Marionette does.
"""

import json
import shutil
import time
from contextlib import contextmanager
from pathlib import Path

WIDTH, HEIGHT = 1280, 900
_PATIENCE = 60  # seconds
_QUIET_FIREFOX = {  # besides Marionette's own, which turn off telemetry and updates
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "toolkit.telemetry.enabled": False,
}


class Tab:
    """Each browser adds:

    - `open(url)`, `reload()`, `resize(width, height)`, `dark()` and `screenshot(file)`;
    - `evaluate("(argument) => ...", argument)`, which awaits a promise, and takes and gives JSON;
    - `click(selector)`, and `move(x, y)` and `click_at(x, y)` in the viewport's pixels;
    - `press("ArrowDown")`, `press("Shift+Tab")` and `type("words")`, on whatever has the focus;
    - `select(selector, label)`, and `saved(selector)`: the bytes that a click on it downloads;
    - `enter_frame()`, after which `evaluate`, `click` and `select` act in the page's first frame;
    - `errors()`: what the page has thrown or logged as an error.
    """

    def centre(self, selector):
        """Of the first match, which is scrolled into view."""
        return self.evaluate(
            """(selector) => {
              const found = document.querySelector(selector);
              found.scrollIntoView({ block: "nearest", inline: "nearest" });
              const box = found.getBoundingClientRect();
              return [box.x + box.width / 2, box.y + box.height / 2];
            }""",
            selector,
        )

    def hover(self, selector):
        self.move(*self.centre(selector))

    def texts(self, selector):
        return self.evaluate(
            "(selector) => [...document.querySelectorAll(selector)].map((e) => e.textContent)",
            selector,
        )

    def address(self):
        return self.evaluate("() => location.href")

    def back(self):
        self._travel(-1)

    def forward(self):
        self._travel(1)

    def _travel(self, steps):
        """Within the page, whose own listeners have run when this returns."""
        self.evaluate(
            """(steps) => new Promise((done, fail) => {
              addEventListener("hashchange", () => done(), { once: true });
              setTimeout(() => fail(new Error("The address did not change.")), 30000);
              history.go(steps);
            })""",
            steps,
        )


class ChromiumTab(Tab):
    def __init__(self, page, faults):
        self.page, self.frame, self.faults = page, page.main_frame, faults

    def open(self, url):
        self.page.goto("about:blank")
        self.page.goto(url)
        self.frame = self.page.main_frame

    def reload(self):
        self.page.reload()

    def resize(self, width, height):
        self.page.set_viewport_size({"width": width, "height": height})

    def dark(self):
        self.page.emulate_media(color_scheme="dark")

    def screenshot(self, file):
        self.page.screenshot(path=file)

    def evaluate(self, function, argument=None):
        return self.frame.evaluate(function, argument)

    def move(self, x, y):
        self.page.mouse.move(x, y)

    def click_at(self, x, y):
        self.page.mouse.click(x, y)

    def click(self, selector):
        self.frame.locator(selector).first.click()

    def press(self, key):
        self.page.keyboard.press(key)

    def type(self, text):
        self.page.keyboard.type(text)

    def select(self, selector, label):
        self.frame.locator(selector).first.select_option(label=label)

    def saved(self, selector):
        with self.page.expect_download() as download:
            self.click(selector)
        return Path(download.value.path()).read_bytes()

    def enter_frame(self):
        self.frame = self.page.query_selector("iframe").content_frame()
        self.frame.wait_for_load_state()

    def errors(self):
        return list(self.faults)


class FirefoxTab(Tab):
    def __init__(self, driver):
        self.driver = driver
        self._as_browser("Services.console.reset()")
        self.driver.clear_pref("layout.css.prefers-color-scheme.content-override")
        self.driver.navigate("about:blank")
        self.resize(WIDTH, HEIGHT)

    def _as_browser(self, script):
        with self.driver.using_context("chrome"):
            return self.driver.execute_script(script)

    def open(self, url):
        self.driver.navigate("about:blank")
        self.driver.navigate(url)

    def reload(self):
        self.driver.refresh()

    def resize(self, width, height):
        more = self.evaluate("() => [outerWidth - innerWidth, outerHeight - innerHeight]")
        self.driver.set_window_rect(width=width + more[0], height=height + more[1])
        _wait(lambda: self.evaluate("() => [innerWidth, innerHeight]") == [width, height])

    def dark(self):
        self.driver.set_pref("layout.css.prefers-color-scheme.content-override", 0)
        _wait(lambda: self.evaluate("() => matchMedia('(prefers-color-scheme: dark)').matches"))

    def screenshot(self, file):
        Path(file).write_bytes(self.driver.screenshot(format="binary", full=False))

    def evaluate(self, function, argument=None):
        script = f"return (async () => JSON.stringify(await ({function})(arguments[0])))()"
        answer = self.driver.execute_script(script, [argument], sandbox=None)
        return json.loads(answer or "null")

    def _pointer(self, x, y):
        mouse = self.driver.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
        return mouse.pointer_move(round(x), round(y), duration=0)

    def move(self, x, y):
        self._pointer(x, y).perform()

    def click_at(self, x, y):
        self._pointer(x, y).click().perform()

    def click(self, selector):
        self.driver.find_element("css selector", selector).click()

    def press(self, key):
        from marionette_driver.keys import Keys

        spelt = key.replace("Arrow", "").replace("Page", "Page_").replace("Backspace", "Back_space")
        keys = [getattr(Keys, name.upper()) if name[1:] else name for name in spelt.split("+")]
        keyboard = self.driver.actions.sequence("key", "keyboard")
        for held in keys:
            keyboard.key_down(held)
        for held in reversed(keys):
            keyboard.key_up(held)
        keyboard.perform()

    def type(self, text):
        self.driver.actions.sequence("key", "keyboard").send_keys(text).perform()

    def select(self, selector, label):
        option = """return [...document.querySelector(arguments[0]).options]
          .find((option) => option.label === arguments[1])"""
        self.driver.execute_script(option, [selector, label]).click()

    def saved(self, selector):
        self.click(selector)
        finished = """return (async () => {
          const list = await Downloads.getList(Downloads.ALL);
          const [done] = (await list.getAll()).filter((download) => download.succeeded);
          if (done) await list.remove(done);
          return done?.target.path;
        })()"""
        return Path(_wait(lambda: self._as_browser(finished))).read_bytes()

    def enter_frame(self):
        self.driver.switch_to_frame(0)

    def errors(self):
        return self._as_browser(
            """return Services.console.getMessageArray()
              .filter((m) => m instanceof Ci.nsIScriptError && m.flags === m.errorFlag)
              .filter((m) => /^(file:|about:srcdoc)/.test(m.sourceName))
              .map((m) => m.errorMessage)"""
        )


def _wait(condition):
    deadline = time.monotonic() + _PATIENCE
    while not (answer := condition()):
        assert time.monotonic() < deadline, "The browser did not get there."
        time.sleep(0.02)
    return answer


@contextmanager
def chromium():
    """A page of Playwright's, and the list of what it throws, logs as an error or fetches."""
    from playwright.sync_api import sync_playwright

    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})
        faults = []
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda sent: sent.url.startswith("http") and faults.append(sent.url))
        yield page, faults
        browser.close()


@contextmanager
def firefox(folder):
    """Marionette's driver of a new Firefox, whose profile, log and downloads are in `folder`."""
    from marionette_driver.marionette import Marionette

    program = shutil.which("firefox-esr") or shutil.which("firefox")
    assert program, "This test needs Firefox: apt-get install firefox-esr"
    downloads = {
        "browser.download.folderList": 2,
        "browser.download.dir": str(folder),
        "browser.download.alwaysOpenPanel": False,
    }
    driver = Marionette(
        bin=program,
        app="fxdesktop",
        port=0,
        headless=True,
        workspace=str(folder),
        gecko_log=str(folder / "firefox.log"),
        prefs=_QUIET_FIREFOX | downloads | {"gfx.webrender.all": False},
    )
    try:
        driver.start_session()
        yield driver
    finally:
        driver.cleanup()
        driver.instance.profile.restore = False  # or it would tidy up noisily as Python exits
