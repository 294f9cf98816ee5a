"""Chromium and Firefox open a report and /ui, on a phone's screen and a laptop's.

There must be no console error and no outside request, nothing may be cut off, and markup stays text.
SCREENSHOTS names a folder for pictures of each page, light and dark.
"""

import json
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from playwright.sync_api import Browser, Page, expect, sync_playwright

from scripts.lib.processes import BINARY, Server, backends, require, start

MARKUP = "<img src=x onerror=alert(1)></script></svg>é"
LONG_NAME = "llama-3.1-70b-instruct-on-eight-gpus-with-speculation-fp8"
WIDTHS = [390, 1280]
# Whatever is wider than the screen, or than the box that holds it.
CUT_OFF = """[...document.querySelectorAll("html, .card, figure, td, th")]
    .filter((it) => it.checkVisibility() && it.clientWidth > 1 && it.scrollWidth > it.clientWidth + 1)
    .map((it) => it.textContent.trim().slice(0, 40))"""
SMALLEST_CHART_TEXT = """Math.min(...[...document.querySelectorAll("figure text")].filter((it) => it.checkVisibility())
    .map((it) => parseFloat(getComputedStyle(it).fontSize) * Math.hypot(it.getScreenCTM().a, it.getScreenCTM().b)))"""
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


class MarkupEngine(BaseHTTPRequestHandler):
    """Says markup, and then fails with markup."""

    def do_GET(self) -> None:
        self.send_error(404)

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.end_headers()
        for event in [
            {"choices": [{"delta": {"content": f"output {MARKUP}"}}]},
            {"error": {"message": f"error {MARKUP}"}},
        ]:
            with suppress(ConnectionError):
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def watched(browser: Browser, url: str, origin: str, is_refused: bool = False) -> Iterator[Page]:
    problems: list[str] = []
    # Firefox as Debian ships it cannot emulate these.
    page = browser.new_page(color_scheme="null", contrast="null", forced_colors="null", reduced_motion="null")
    page.on("console", lambda message: problems.append(message.text) if message.type == "error" else None)
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("request", lambda request: None if request.url.startswith(origin) else problems.append(request.url))
    page.goto(url)
    yield page
    expect(page.locator("img")).to_have_count(0)
    problems = [problem for problem in problems if not (is_refused and "Failed to load resource" in problem)]
    require(not problems, f"{browser.browser_type.name}, {url}: no errors and no outside requests {problems or ''}")
    page.close()


def check_layout(browser: Browser, page: Page, name: str) -> None:
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 900})
        if (folder := os.environ.get("SCREENSHOTS")) and browser.browser_type.name == "chromium":
            for scheme in ("dark", "light"):
                page.emulate_media(color_scheme=scheme)
                page.screenshot(path=f"{folder}/{name}-{width}-{scheme}.png", full_page=True)
        cut, smallest = page.evaluate(CUT_OFF), page.evaluate(SMALLEST_CHART_TEXT)
        require(not cut and smallest >= 10, f"{name} at {width} px: nothing is cut off or too small {cut or ''}")


def write_report(gateway: Server) -> str:
    options = "-c config.toml --out run --concurrency 1,4 --rounds 3 --requests 4 --output-tokens 4 --positions 32"
    bench = subprocess.run(
        [BINARY, "bench", *options.split()], cwd=gateway.folder, capture_output=True, text=True, check=False
    )
    require("`broken` answered nothing" in bench.stderr, "the bench ran, and one backend failed")
    return (gateway.folder / "run/report.html").as_uri()


def check_report(browser: Browser, url: str) -> None:
    with watched(browser, url, url) as page:
        expect(page.locator("h1")).to_contain_text(MARKUP)
        expect(page.locator("#overview table")).to_contain_text(LONG_NAME)
        expect(page.locator("#overview")).to_contain_text("Left out: broken")
        expect(page.get_by_text(f"The first said: error {MARKUP}").first).to_be_visible()
        check_layout(browser, page, "report")
        point = page.locator("figure .hit").nth(3)
        point.scroll_into_view_if_needed()
        page.wait_for_timeout(200)
        point.dispatch_event("pointerover", {"pointerType": "touch"})
        expect(page.locator("#tip")).to_be_visible()
        expect(page.locator("#tip")).to_be_hidden()


def ask(page: Page, tokens: int) -> None:
    page.get_by_label("Prompt").fill("Hello")
    page.locator("#length").fill(str(tokens))
    page.get_by_role("button", name="Send").click()


def check_ui(browser: Browser, gateway: Server) -> None:
    # The page that asks for a key comes with a 401, which the browser notes.
    with watched(browser, f"{gateway.url}/ui", gateway.url, is_refused=True) as page:
        for key, shown in [("wrong", "#refused"), ("k", "main")]:
            page.locator("#key").fill(key)
            page.get_by_role("button", name="Unlock").click()
            expect(page.locator(shown)).to_be_visible()
        expect(page.locator("#backends tr")).to_have_count(4)
        ask(page, 5)
        cards = page.locator("#answers .card")
        expect(cards.nth(0)).to_contain_text("5 tokens in")
        expect(cards.nth(1)).to_contain_text(f"{MARKUP}simTTFT")
        expect(cards.nth(3)).to_contain_text(f"error {MARKUP}output {MARKUP}")
        expect(page.locator("#requests tr")).to_have_count(4)
        check_layout(browser, page, "ui")

        page.evaluate("getSelection().selectAllChildren(document.querySelector('#backends td'))")
        page.wait_for_timeout(1500)
        require("plain" in page.evaluate("getSelection().toString()"), "selected text outlasts a refresh")
        ask(page, 10_000)
        page.get_by_role("button", name="Stop").click()
        expect(cards.nth(0)).to_contain_text("stopped")

        gateway.process.send_signal(signal.SIGSTOP)
        expect(page.locator("#status")).to_contain_text("no answer", timeout=10_000)
        expect(page.locator("#backends tr").nth(1)).to_contain_text("unknown")


def main() -> None:
    with ExitStack() as stack:
        engine = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), MarkupEngine))
        threading.Thread(target=engine.serve_forever, daemon=True).start()
        slow, quick = (stack.enter_context(start(f"sim {times}")).url for times in ["", "--ttft 20ms --itl 4ms"])
        urls = {"plain": slow, MARKUP: slow, LONG_NAME: quick, "broken": f"127.0.0.1:{engine.server_port}"}
        config = "api_keys = ['k']\n" + backends(urls, "engine = 'openai'\nmodel = 'sim'")
        report = write_report(stack.enter_context(start("serve -c config.toml", config)))
        playwright = stack.enter_context(sync_playwright())
        for browser in [
            playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET),
            playwright.firefox.launch(executable_path=shutil.which("firefox-esr"), channel="moz-firefox"),
        ]:
            check_report(browser, report)
            with start("serve -c config.toml", config) as gateway:
                check_ui(browser, gateway)


if __name__ == "__main__":
    main()
