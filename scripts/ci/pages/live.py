"""/ui tells the truth while people select, click twice and ask many backends."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from playwright.sync_api import Browser, Page, expect

from scripts.ci.pages.browser import check_layout, watched
from scripts.lib.processes import Server, backends, require, start

LONG_MODEL = "Meta-Llama-3.1-405B-Instruct-FP8-dynamic-v2.1"
# For the gateway to notice a change in an engine, on a busy machine too.
PATIENCE_MS = 60_000


@dataclass
class Scene:
    page: Page
    gateway: Server
    engines: dict[str, Server]


@contextmanager
def scene(browser: Browser, sims: dict[str, str]) -> Iterator[Scene]:
    """/ui of a gateway, with a simulator for each name and its flags."""
    with ExitStack() as stack:
        engines = {name: stack.enter_context(start(f"sim {flags}")) for name, flags in sims.items()}
        config = backends({name: engine.url for name, engine in engines.items()})
        gateway = stack.enter_context(start("serve -c config.toml", config))
        page = stack.enter_context(watched(browser, f"{gateway.url}/ui/", gateway.url))
        expect(page).to_have_url(f"{gateway.url}/ui")
        expect(page.locator("#models option")).to_have_count(2 * len(sims))
        yield Scene(page, gateway, engines)


def ask(page: Page, tokens: int, clicks: int = 1) -> None:
    page.get_by_label("Prompt").fill("Hello")
    page.locator("#length").fill(str(tokens))
    page.get_by_role("button", name="Send").click(click_count=clicks, delay=100)


def replace_engine(engine: Server, flags: str, stack: ExitStack) -> None:
    engine.process.kill()
    engine.process.wait()
    stack.enter_context(start(f"sim {flags} --listen {engine.url.removeprefix('http://')}"))


def check_selection(browser: Browser) -> None:
    with scene(browser, {"a": "", "b": ""}) as it:
        ask(it.page, 2)
        expect(it.page.locator("#requests tr")).to_have_count(2)
        it.page.evaluate("getSelection().selectAllChildren(document.querySelector('main'))")
        it.engines["b"].process.kill()
        expect(it.page.locator("#backends tr").nth(1)).to_contain_text("down", timeout=PATIENCE_MS)
        expect(it.page.locator("#paused")).to_be_visible()
        it.page.evaluate("getSelection().empty()")
        expect(it.page.locator("#paused")).to_be_hidden()


def check_many_backends(browser: Browser) -> None:
    with scene(browser, {f"engine-{number}": "--itl 500ms" for number in range(9)}) as it:
        it.page.evaluate("""window.statuses = []; const status = document.getElementById("status");
            new MutationObserver(() => statuses.push(status.textContent)).observe(status, { childList: true })""")
        ask(it.page, 12)
        expect(it.page.locator("#answers .card", has_text="12 tokens in")).to_have_count(9, timeout=PATIENCE_MS)
        statuses = it.page.evaluate("statuses")
        require(statuses and all("live" in status for status in statuses), "/ui stays live while nine are asked")
        dots = it.page.locator("#legend .name").evaluate_all("(all) => all.map((it) => it.style.cssText)")
        require(len(set(dots)) == 9, "each of nine backends has its own colour")


def check_output_chart(browser: Browser) -> None:
    with scene(browser, {"a": "--itl 30ms", "b": "--itl 60ms"}) as it:
        ask(it.page, 100_000)
        caption = it.page.locator("#history span").nth(1)
        expect(caption).to_have_text(re.compile(r"from 0 to [2-6]\d\.\d tokens/s"), timeout=PATIENCE_MS)
        expect(it.page.locator("#requests tr")).to_have_count(0)
        it.page.get_by_role("button", name="Stop").click()
        expect(it.page.locator("#requests tr")).to_have_count(2)


def check_double_clicks(browser: Browser) -> None:
    with scene(browser, {"a": "--ttft 0ms --itl 1s"}) as it:
        stop = it.page.get_by_role("button", name="Stop")
        ask(it.page, 1000, clicks=2)
        expect(it.page.locator("#answers")).to_contain_text("writing")
        stop.dblclick(delay=100)
        expect(it.page.locator("#answers")).to_contain_text("stopped")

        # This answer is over between the two clicks.
        ask(it.page, 1, clicks=2)
        expect(it.page.locator("#answers")).to_contain_text("1 tokens in")
        it.page.wait_for_timeout(1500)
        expect(it.page.locator("#requests tr")).to_have_count(2)


def check_models(browser: Browser) -> None:
    with scene(browser, {"a": "--model first", "private": ""}) as it, ExitStack() as stack:
        it.page.locator("select[name=private]").select_option(label="(do not ask)")
        ask(it.page, 2)
        expect(it.page.locator("#requests tr")).to_have_count(1)

        replace_engine(it.engines["a"], f"--model {LONG_MODEL}", stack)
        expect(it.page.locator("select[name=a]")).to_have_value(LONG_MODEL, timeout=2 * PATIENCE_MS)
        ask(it.page, 2)
        expect(it.page.locator("#requests tr")).to_have_count(2)
        expect(it.page.locator("#requests")).not_to_contain_text("private")

        for model in ["first", LONG_MODEL]:
            expect(it.page.locator("#requests")).to_contain_text(model)
            expect(it.page.locator("#legend")).to_contain_text(model)
        lines = it.page.locator("#history svg").first.locator("path")
        strokes = lines.evaluate_all("(all) => all.map((it) => it.style.stroke)")
        require(len(set(strokes)) == len(strokes) > 1, "two models of one backend have two colours")
        check_layout(browser, it.page, "ui-models")


def check(browser: Browser) -> None:
    for one in [check_selection, check_many_backends, check_output_chart, check_double_clicks, check_models]:
        one(browser)
