"""Headless Chromium opens a report and /ui: no console error, no outside request, and markup stays text."""

import json
import shutil
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from playwright.sync_api import Browser, Page, expect, sync_playwright

from scripts.lib.processes import BINARY, Server, backends, require, start

MARKUP = "<img src=x onerror=alert(1)></script></svg>é"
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
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def watched(browser: Browser, url: str, origin: str, expected_error: str | None = None) -> Iterator[Page]:
    problems: list[str] = []
    page = browser.new_page()
    page.on("console", lambda message: problems.append(message.text) if message.type == "error" else None)
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("request", lambda request: None if request.url.startswith(origin) else problems.append(request.url))
    page.goto(url)
    yield page
    expect(page.locator("img")).to_have_count(0)
    page.set_viewport_size({"width": 375, "height": 700})
    require(page.evaluate("document.documentElement.scrollWidth <= innerWidth"), "it fits a narrow screen")
    problems = [problem for problem in problems if not (expected_error and expected_error in problem)]
    require(not problems, f"{url}: no errors and no outside requests {problems or ''}")
    page.close()


def check_report(browser: Browser, gateway: Server) -> None:
    options = "-c config.toml --out run --concurrency 1,4 --rounds 2 --requests 4 --output-tokens 4"
    bench = subprocess.run(
        [BINARY, "bench", *options.split()], cwd=gateway.folder, capture_output=True, text=True, check=False
    )
    require("`broken` answered nothing" in bench.stderr, "the bench ran, and one backend failed")
    url = (gateway.folder / "run/report.html").as_uri()
    with watched(browser, url, url) as page:
        expect(page.locator("h1")).to_contain_text(MARKUP)
        expect(page.get_by_role("cell", name=f"error {MARKUP}").first).to_be_visible()
        expect(page.locator("figure svg")).to_have_count(12)
        page.locator("figure .hit").nth(3).hover()
        expect(page.locator("#tip")).to_contain_text("requests/s")


def check_ui(browser: Browser, gateway: Server, key: str | None) -> None:
    # The page that asks for a key comes with a 401, which the browser notes.
    with watched(browser, f"{gateway.url}/ui", gateway.url, key and "401") as page:
        if key:
            page.locator("#key").fill(key)
            page.get_by_role("button", name="Unlock").click()
        expect(page.locator("#backends tr")).to_have_count(3)
        page.get_by_label("Prompt").fill("Hello")
        page.locator("#length").fill("5")
        page.get_by_role("button", name="Send").click()
        cards = page.locator("#answers .card")
        expect(cards.nth(0)).to_contain_text("5 tokens in")
        expect(cards.nth(1)).to_contain_text(f"{MARKUP}TTFT")
        expect(cards.nth(2)).to_contain_text(f"error {MARKUP}output {MARKUP}")
        expect(page.locator("#requests tr")).to_have_count(3)


def main() -> None:
    with ExitStack() as stack:
        engine = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), MarkupEngine))
        threading.Thread(target=engine.serve_forever, daemon=True).start()
        sim = stack.enter_context(start("sim"))
        urls = {"plain": sim.url, MARKUP: sim.url, "broken": f"127.0.0.1:{engine.server_port}"}
        config = backends(urls, "engine = 'openai'\nmodel = 'sim'")
        playwright = stack.enter_context(sync_playwright())
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        gateway = stack.enter_context(start("serve -c config.toml", config))
        check_report(browser, gateway)
        check_ui(browser, gateway, None)
        check_ui(browser, stack.enter_context(start("serve -c config.toml", f"api_keys = ['k']\n{config}")), "k")


if __name__ == "__main__":
    main()
