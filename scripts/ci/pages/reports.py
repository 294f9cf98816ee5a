"""Each kind of report, on simulators whose truth is known, says nothing that misleads."""

import json
import re
import shutil
import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from playwright.sync_api import Browser, Locator, Page, expect

from scripts.ci.pages.browser import PHONE, check_layout, watched
from scripts.lib.processes import BINARY, backends, require, start

BRIEF = "--rounds 3 --burst --warmup 0 --output-tokens 4"
NIGHTS = range(1, 8)


def paceline(folder: Path, arguments: str, status: int = 0) -> None:
    ran = subprocess.run([BINARY, *arguments.split()], cwd=folder, capture_output=True, text=True, check=False)
    if ran.returncode != status:
        raise RuntimeError(f"paceline {arguments} ended with {ran.returncode}: {ran.stdout}{ran.stderr}")


@contextmanager
def engines(folder: Path, sims: dict[str, str]) -> Iterator[dict[str, str]]:
    """Simulators with these names and flags, which config.toml names. Gives their URLs."""
    with ExitStack() as stack:
        urls = {name: stack.enter_context(start(f"sim {flags}")).url for name, flags in sims.items()}
        (folder / "config.toml").write_text(backends(urls, "cost_per_hour = 1"))
        yield urls


@contextmanager
def report(browser: Browser, folder: Path, name: str) -> Iterator[Page]:
    url = (folder / name / "report.html").as_uri()
    with watched(browser, url, url) as page:
        yield page
        check_layout(browser, page, name)


def line(page: Page, label: str) -> Locator:
    return page.locator("#overview p", has_text=f"{label}:")


def chart(page: Page, title: str) -> Locator:
    return page.locator("figure", has=page.locator("figcaption", has_text=title))


def dots(figure: Locator, colour: str) -> Locator:
    """The points of one colour, without the legend's."""
    return figure.locator(f"circle[r='3'][fill='{colour}']")


def check_ineligible(browser: Browser, folder: Path) -> None:
    sims = {
        "f16": "--ttft 400ms --itl 30ms",
        "q8": "--ttft 60ms --itl 5ms",
        "q2": "--ttft 5ms --itl 1ms --distort 2",
        "flaky": "--ttft 5ms --itl 1ms --slots 2 --fault server-error --fault-every 9",
    }
    work = f"{BRIEF} --concurrency 1,4,16 --requests 16 --prompt-tokens 1500 --positions 32 --slo-e2e 20s"
    with engines(folder, sims):
        paceline(folder, f"bench -c config.toml --out sweep {work}")

    with report(browser, folder, "sweep") as page:
        expect(page.locator("#overview .headline")).to_contain_text("of the eligible backends, q8 wins")
        expect(line(page, "Trust")).to_contain_text("Stars are withheld")
        for name in ["q2", "flaky"]:
            for label in ["Cost", "Capacity"]:
                expect(line(page, label)).to_contain_text(f"✗ {name}")
            for place in [page.locator("figure"), page.locator("h1 .name, thead th")]:
                mentions = place.filter(has_text=name)
                expect(mentions).not_to_have_count(0)
                expect(mentions.filter(has_not_text=re.compile(rf"✗\s{name}"))).to_have_count(0)

        distance = chart(page, "distance")
        for colour, count in [("#E69F00", 1), ("#009E73", 0), ("#CC79A7", 0)]:
            expect(dots(distance, colour)).to_have_count(count)
        expect(chart(page, "Throughput at each load")).to_contain_text("log scale")
        expect(chart(page, "against prompt length")).to_have_count(0)
        tables = page.locator("#figures").inner_text()
        unseparated = re.findall(r"(?<![.\d])\d{4}", tables)
        require(re.search(r"\d,\d{3}", tables) and not unseparated, f"thousands are set apart {unseparated or ''}")

    with report(browser, folder, "sweep") as page:
        page.set_viewport_size({"width": PHONE, "height": 800})
        page.reload()
        box = page.locator("figure").first.bounding_box()
        require(box and box["y"] + box["height"] < 900, "on a phone, the answer and its chart come first")
        expect(page.locator("#figures table").first).to_be_hidden()
        page.get_by_role("link", name="Figures").click()
        expect(page.locator("#figures table").first).to_be_in_viewport()


def check_other_traffic(browser: Browser, folder: Path) -> None:
    with engines(folder, {"shared": "", "slow": "--ttft 400ms", "quick": "--ttft 20ms"}) as urls:
        body = json.dumps({"prompt": "a", "stream": True, "max_tokens": 100_000}).encode()
        with urllib.request.urlopen(f"{urls['shared']}/v1/completions", body):
            paceline(folder, f"bench -c config.toml --out traffic {BRIEF} --requests 4 --positions 0")

    with report(browser, folder, "traffic") as page:
        expect(page.locator("#audit")).to_contain_text("other-traffic")
        expect(page.locator("#figures tr", has_text="TTFT p50").first).to_contain_text(re.compile("×.* of slow"))


def check_tune(browser: Browser, folder: Path) -> None:
    command = (
        f"exec {BINARY} sim --listen 127.0.0.1:{{port}} --step 30ms --crash-after {{crash}} # --api-key sk-0123456789"
    )
    vary = "{ crash = [800, 900, 2] }"
    (folder / "config.toml").write_text(f"[backends.sim]\ncommand = '{command}'\nvary = {vary}\n")
    paceline(folder, f"tune -c config.toml --out tune {BRIEF} --concurrency 2 --requests 4 --positions 0")
    tune = json.loads((folder / "tune/summary.json").read_text())["tune"]

    with report(browser, folder, "tune") as page:
        headline = page.locator("#overview .headline").inner_text()
        named = [candidate["name"] for candidate in tune["candidates"] if candidate["name"] in headline]
        require(min(named, key=headline.index) == tune["best"], "a tune leads with the candidate that it keeps")
        expect(page.locator("#launch")).to_contain_text(
            re.compile(r"--step 30ms --crash-after \d00 # --api-key \[secret\]")
        )
        expect(page.locator("body")).not_to_contain_text("sk-0123456789")
        expect(page.locator("#overview")).to_contain_text("best.toml")
        expect(page.locator("#failures")).to_contain_text("crash=2")
        expect(page.locator("#failures")).not_to_contain_text("None")


def check_verify(browser: Browser, folder: Path) -> None:
    with engines(folder, {"f16": "", "q2": "--distort 2"}):
        paceline(folder, "verify -c config.toml --out verify --quick --positions 32 --max-kl 0.01", status=1)

    with report(browser, folder, "verify") as page:
        expect(page.locator(".headline").first).to_contain_text("FAIL")
        expect(page.locator("#gate")).to_contain_text("q2")
        expect(page.locator("#repeat pre").first).to_contain_text("--max-kl 0.01 --quick")


def write_night(folder: Path, night: int) -> None:
    """The run `template` with chosen times: vllm is 1.5× slower from night 4, and llama fails on night 2."""
    run = folder / f"nights/nightly-{night}"
    shutil.copytree(folder / "template", run)
    manifest = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(manifest | {"started_at": f"2026-03-0{night}T02:00:00Z"}))

    records = [json.loads(text) for text in (run / "requests.jsonl").read_text().splitlines()]
    for number, record in enumerate(records):
        slowdown = 2 if record["backend"] == "llama" else 1.5 if night >= 4 else 1
        scale = slowdown * (1 + (night * 7 + record["round"] * 3) % 5 / 500)
        record |= {"ttft_ms": 100 * scale, "tpot_ms": 10 * scale, "e2e_ms": 130 * scale, "lag_ms": 0}
        record["started_at"] = f"2026-03-0{night}T02:00:{record['round']:02}Z"
        if (record["backend"], night, number % 2) == ("llama", 2, 0):
            record |= {"outcome": "error", "error": "out of memory"}
    # So that the order of appearance differs from night to night.
    records.sort(key=lambda record: record["backend"], reverse=night % 2 == 0)
    (run / "requests.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def check_runs_over_time(browser: Browser, folder: Path) -> None:
    with engines(folder, {"llama": "", "vllm": ""}):
        paceline(folder, f"bench -c config.toml --out template {BRIEF} --concurrency 2,4 --requests 4 --positions 0")
    for night in NIGHTS:
        write_night(folder, night)
    paceline(folder, "report nights --out trend")
    paceline(folder, "report nights/nightly-3 nights/nightly-4 --out pair")

    with report(browser, folder, "trend") as page:
        expect(page.locator("#overview")).to_contain_text("vllm got 1.5× slower at nightly-4")
        expect(page.locator("#overview")).not_to_contain_text("llama got")
        expect(page.locator("#work-1")).to_contain_text("✗ llama in nightly-2: 6 of its 12 requests failed")
        figures = page.locator("figure").all()
        require(figures, "a trend has charts")
        for figure in figures:
            expect(figure).to_contain_text(re.compile("Mar 7.*Mar 1", re.DOTALL))
            expect(dots(figure, "#1B84C6")).to_have_count(len(NIGHTS) - 1)
            expect(dots(figure, "#E69F00")).to_have_count(len(NIGHTS))

    with report(browser, folder, "pair") as page:
        headlines = page.locator("#overview .headline")
        expect(headlines).to_have_count(2)
        for name in ["llama", "vllm"]:
            expect(headlines.filter(has_text=f"{name}@nightly-4")).to_contain_text(f"Against {name}@nightly-3")


def check(browser: Browser) -> None:
    for one in [check_ineligible, check_other_traffic, check_tune, check_verify, check_runs_over_time]:
        with tempfile.TemporaryDirectory() as folder:
            one(browser, Path(folder))
