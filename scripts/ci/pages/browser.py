"""What holds for every page: no console error, no outside request, and nothing cut off or printed over."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, Page, expect

from scripts.lib.processes import require

PHONE = 390
WIDTHS = [PHONE, 1280]
# Whatever is wider than the screen, or than the box that holds it.
CUT_OFF = """[...document.querySelectorAll("html, .card, figure, td, th")]
    .filter((it) => it.checkVisibility() && it.clientWidth > 1 && it.scrollWidth > it.clientWidth + 1)
    .map((it) => it.textContent.trim().slice(0, 40))"""
SMALLEST_CHART_TEXT = """Math.min(...[...document.querySelectorAll("figure text")].filter((it) => it.checkVisibility())
    .map((it) => parseFloat(getComputedStyle(it).fontSize) * Math.hypot(it.getScreenCTM().a, it.getScreenCTM().b)))"""
# A text's box is taller than its letters.
OVERPRINTED = """[...document.querySelectorAll("figure svg")].filter((it) => it.checkVisibility()).flatMap((chart) => {
    const texts = [...chart.querySelectorAll("text")].map((it) => [it.textContent.trim(), it.getBoundingClientRect()]);
    const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 4;
    return texts.flatMap(([text, box], at) => texts.slice(0, at).filter(([, it]) => overlap(box, it))
        .map(([other]) => `${text} on ${other}`));
})"""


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
        overprinted = page.evaluate(OVERPRINTED)
        require(not overprinted, f"{name} at {width} px: no text is printed over another {overprinted or ''}")
