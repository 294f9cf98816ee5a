"""A real Prometheus scrapes the gateway under load, and answers every query in the dashboards."""

import bisect
import json
import math
import re
import shutil
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from scripts.lib.processes import Server, backends, free_address, require, start

DASHBOARDS = Path(__file__).resolve().parents[2] / "dashboards"
TTFT, ITL = 0.05, 0.012
VALUES = {"$model": ".*", "$backend": ".*", "$traffic": ".*", "$__rate_interval": "1m"}
# Encodes "a" and "b" together as one token, so that those two ids drift.
TOKENIZER = {
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]},
    "decoder": {"type": "Fuse"},
}


def fetch(url: str, body: object = None) -> str:
    with urllib.request.urlopen(url, json.dumps(body).encode() if body else None) as reply:
        return str(reply.read().decode())


def load(gateway: Server, seconds: float) -> None:
    """Plain streams, with some of everything that a panel can show."""
    prompts: list[object] = ["hello"] * 4 + [[0, 1], "!server-error", []]
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for prompt in prompts:
            with suppress(urllib.error.HTTPError):
                fetch(f"{gateway.url}/v1/completions", {"prompt": prompt, "max_tokens": 10, "stream": True})


def query(prometheus: str, expression: str) -> list[dict[str, Any]]:
    for variable, value in VALUES.items():
        expression = expression.replace(variable, value)
    answer = json.loads(fetch(f"http://{prometheus}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"))
    return [series for series in answer["data"]["result"] if math.isfinite(float(series["value"][1]))]


def check_structure(board: dict[str, Any]) -> None:
    """What can be checked of a dashboard without Grafana."""
    declared = {variable["name"] for variable in board["templating"]["list"]} | {"__rate_interval", "__all"}
    boxes = [panel["gridPos"] for panel in board["panels"]]
    cells = [(box["x"] + x, box["y"] + y) for box in boxes for x in range(box["w"]) for y in range(box["h"])]
    require(
        set(re.findall(r"\$\{?(\w+)", json.dumps(board))) <= declared
        and len({panel["id"] for panel in board["panels"]}) == len(boxes)
        and len(set(cells)) == len(cells)
        and max(x for x, _ in cells) < 24,
        f"{board['title']}: its variables are declared, and its panels are distinct and do not overlap",
    )


def check_queries(prometheus: str, board: dict[str, Any], bounds: list[float]) -> None:
    for variable in board["templating"]["list"][1:]:
        series, label = variable["query"].removeprefix("label_values(").removesuffix(")").rsplit(", ", 1)
        require(any(label in found["metric"] for found in query(prometheus, series)), f"${variable['name']} has values")
    for panel in board["panels"]:
        [target] = panel["targets"]
        found = query(prometheus, target["expr"])
        named = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        require(found and named <= set(found[0]["metric"]), f"{panel['title']}: {len(found)} series")
        if truth := {"TTFT p50": TTFT, "ITL p50": ITL, "TPOT p50": ITL}.get(panel["title"]):
            for series in found:
                value = float(series["value"][1])
                distance = abs(bisect.bisect_left(bounds, value) - bisect.bisect_left(bounds, truth))
                require(distance <= 1, f"  {series['metric']}: {value:.4f} s, within a bucket of {truth}")


def main() -> None:
    subprocess.run(["promtool", "check", "config", "prometheus.yml"], cwd=DASHBOARDS / "prometheus", check=True)
    subprocess.run(["promtool", "test", "rules", "rules.test.yml"], cwd=DASHBOARDS / "prometheus", check=True)
    with ExitStack() as stack:
        sim = stack.enter_context(start(f"sim --ttft {TTFT * 1e3:.0f}ms --itl {ITL * 1e3:.0f}ms"))
        (sim.folder / "t.json").write_text(json.dumps(TOKENIZER))
        config = (
            f"[health]\nfailures = 99\n[models.sim]\ntokenizer = '{sim.folder}/t.json'\nmirror = ['copy', 'gone']\n"
        )
        urls = {"a": sim.url, "b": sim.url, "copy": sim.url, "gone": free_address()}
        config += backends(urls, "engine = 'openai'\nmodel = 'sim'\nprompts = 'text'")
        gateway = stack.enter_context(start("serve -c config.toml", config))

        scrape = (DASHBOARDS / "prometheus/prometheus.yml").read_text().replace("5s", "1s")
        (gateway.folder / "prometheus.yml").write_text(scrape.replace("127.0.0.1:8080", gateway.url.split("//")[1]))
        shutil.copy(DASHBOARDS / "prometheus/rules.yml", gateway.folder)
        address = free_address()
        options = ["--config.file=prometheus.yml", f"--web.listen-address={address}", "--storage.tsdb.path=data"]
        prometheus = stack.enter_context(
            subprocess.Popen(["prometheus", *options, "--log.level=warn"], cwd=gateway.folder)
        )
        stack.callback(prometheus.terminate)
        with ThreadPoolExecutor() as pool:
            list(pool.map(load, [gateway] * 4, [20] * 4))

        page = fetch(f"{gateway.url}/metrics")
        require(
            subprocess.run(["promtool", "check", "metrics"], input=page.encode(), check=False).returncode == 0,
            "promtool: metrics",
        )
        bounds = sorted({float(bound) for bound in re.findall(r'le="([\d.]+)"', page)})
        for path in sorted((DASHBOARDS / "grafana").glob("*.json")):
            board = json.loads(path.read_text())
            check_structure(board)
            check_queries(address, board, bounds)
        for rule in re.findall(r"record: (\S+)", (DASHBOARDS / "prometheus/rules.yml").read_text()):
            require(query(address, rule), f"{rule} is recorded")


if __name__ == "__main__":
    main()
