"""How often bench, gate and tune see a difference between equal simulators, and how often they find a true 1.3×.

Each start of a simulator is faster or slower by about a tenth, as real engines' starts differ.

python -m scripts.measure.false_verdicts [RUNS]
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from scripts.lib.processes import BINARY, require

AT_ONCE = 20
FIRST_PORT = 19100
STEP_MS = 8
TRUE_SLOWDOWN = 1.3
MOST_FALSE_VERDICTS = 0.07
FEWEST_FINDS = 0.6
WORK = "--requests 10 --prompt-tokens 8 --output-tokens 8 --warmup 1 --positions 0"
HEADLINE_METRICS = ["ttft_p50", "tpot_p50", "e2e_p50", "output_tokens_per_s"]

# Takes a folder, a port and the second engine's slowdown, and says whether a difference was claimed.
Job = Callable[[Path, int, float], bool]


def backend(name: str, port: int, slowdown: float) -> str:
    command = f"exec {BINARY} sim --listen 127.0.0.1:{port} --step {STEP_MS * slowdown:.1f}ms --noise 0.1"
    return f"[backends.{name}]\nurl = '127.0.0.1:{port}'\ncommand = '{command}'\n"


def summary(folder: Path, config: str, arguments: str, out: str) -> dict[str, Any]:
    (folder / "config.toml").write_text(config)
    command = [BINARY, *f"{arguments} -c config.toml --out {out} {WORK}".split()]
    subprocess.run(command, cwd=folder, capture_output=True, check=False)
    return dict(json.loads((folder / out / "summary.json").read_text()))


def bench(folder: Path, port: int, slowdown: float) -> bool:
    """On any of the four headline metrics."""
    comparisons = summary(folder, backend("a", port, 1) + backend("b", port, slowdown), "bench", "run")["comparisons"]
    outcomes = {comparison["outcome"] for comparison in comparisons if comparison["metric"] in HEADLINE_METRICS}
    return bool(outcomes & {"better", "worse"})


def gate(folder: Path, port: int, slowdown: float) -> bool:
    summary(folder, backend("a", port, 1), "bench", "saved")
    return bool(summary(folder, backend("a", port, slowdown), "bench --gate saved", "run")["gate"]["outcome"] == "fail")


def tune(folder: Path, port: int, slowdown: float) -> bool:
    """Any winner counts. The last of three candidates is the one that may be faster."""
    config = backend("a", port, slowdown) + backend("b", port, slowdown) + backend("c", port, 1)
    return summary(folder, config, "tune", "run")["tune"]["winner"] is not None


def claims(job: Job, runs: int, slowdown: float) -> int:
    def run_once(number: int) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            return job(Path(folder), FIRST_PORT + number, slowdown)

    with ThreadPoolExecutor(AT_ONCE) as pool:
        return sum(pool.map(run_once, range(runs)))


def main(runs: int) -> None:
    counts = {}
    for job in (bench, gate, tune):
        counts[job.__name__] = (claims(job, runs, 1), claims(job, runs // 2, TRUE_SLOWDOWN))
        print(f"     {job.__name__}: {counts[job.__name__]}", flush=True)
    for name, (false, found) in counts.items():
        require(false <= MOST_FALSE_VERDICTS * runs, f"{name}: a false verdict in {false} of {runs} runs")
        require(found >= FEWEST_FINDS * (runs // 2), f"{name}: a true 1.3× found in {found} of {runs // 2} runs")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
