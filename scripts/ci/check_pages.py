"""Browsers open the reports and /ui, on a phone's screen and a laptop's.

SCREENSHOTS names a folder for pictures of each page, light and dark.
"""

import shutil

from playwright.sync_api import sync_playwright

from scripts.ci.pages import live, markup, reports

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def main() -> None:
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        firefox = playwright.firefox.launch(executable_path=shutil.which("firefox-esr"), channel="moz-firefox")
        markup.check([chromium, firefox])
        reports.check(chromium)
        live.check(chromium)


if __name__ == "__main__":
    main()
