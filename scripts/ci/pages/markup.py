"""A report and /ui whose names, outputs and errors are markup, which must stay text."""

import json
import signal
import subprocess
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from playwright.sync_api import Browser, expect

from scripts.ci.pages.browser import check_layout, watched
from scripts.ci.pages.live import ask
from scripts.lib.processes import BINARY, Server, backends, require, start

MARKUP = "<img src=x onerror=alert(1)></script></svg>é"
LONG_NAME = "llama-3.1-70b-instruct-on-eight-gpus-with-speculation-fp8"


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


def check(browsers: list[Browser]) -> None:
    with ExitStack() as stack:
        engine = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), MarkupEngine))
        threading.Thread(target=engine.serve_forever, daemon=True).start()
        slow, quick = (stack.enter_context(start(f"sim {times}")).url for times in ["", "--ttft 20ms --itl 4ms"])
        urls = {"plain": slow, MARKUP: slow, LONG_NAME: quick, "broken": f"127.0.0.1:{engine.server_port}"}
        config = "api_keys = ['k']\n" + backends(urls, "engine = 'openai'\nmodel = 'sim'")
        report = write_report(stack.enter_context(start("serve -c config.toml", config)))
        for browser in browsers:
            check_report(browser, report)
            with start("serve -c config.toml", config) as gateway:
                check_ui(browser, gateway)
