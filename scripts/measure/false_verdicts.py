"""How often bench, gate and tune see a difference between equal simulators, and how often they find a true 1.3×.

Each start of a simulator is faster or slower by about a tenth, as real engines' starts differ.

python -m scripts.measure.false_verdicts [bench] [gate] [tune]
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from scripts.lib.processes import BINARY, require

RUNS = 200
AT_ONCE = 20
FIRST_PORT = 19100
STEP_MS = 8
TRUE_SLOWDOWN = 1.3
MOST_FALSE_VERDICTS = 0.07
FEWEST_FINDS = 0.6
WORK = "--requests 10 --prompt-tokens 8 --output-tokens 8 --warmup 1 --positions 0"
HEADLINE_METRICS = ["ttft_p50", "tpot_p50", "e2e_p50", "output_tokens_per_s"]

# Takes a folder, a port and the second engine's slowdown, and says which verdicts claimed a difference.
Job = Callable[[Path, int, float], dict[str, bool]]


def backend(name: str, port: int, slowdown: float) -> str:
    command = f"exec {BINARY} sim --listen 127.0.0.1:{port} --step {STEP_MS * slowdown:.1f}ms --noise 0.1"
    return f"[backends.{name}]\nurl = '127.0.0.1:{port}'\ncommand = '{command}'\n"


def summary(folder: Path, config: str, arguments: str, out: str) -> dict[str, Any]:
    (folder / "config.toml").write_text(config)
    command = [BINARY, *f"{arguments} -c config.toml --out {out} {WORK}".split()]
    subprocess.run(command, cwd=folder, capture_output=True, check=False)
    return dict(json.loads((folder / out / "summary.json").read_text()))


def bench(folder: Path, port: int, slowdown: float) -> dict[str, bool]:
    comparisons = summary(folder, backend("a", port, 1) + backend("b", port, slowdown), "bench", "run")["comparisons"]
    outcomes = {comparison["metric"]: comparison["outcome"] for comparison in comparisons}
    return {metric: outcomes[metric] in ("better", "worse") for metric in HEADLINE_METRICS}


def gate(folder: Path, port: int, slowdown: float) -> dict[str, bool]:
    summary(folder, backend("a", port, 1), "bench", "saved")
    gated = summary(folder, backend("a", port, slowdown), "bench --gate saved", "run")
    return {"fail": gated["gate"]["outcome"] == "fail"}


def tune(folder: Path, port: int, slowdown: float) -> dict[str, bool]:
    """Any winner counts. The last of three candidates is the one that may be faster."""
    config = backend("a", port, slowdown) + backend("b", port, slowdown) + backend("c", port, 1)
    return {"winner": summary(folder, config, "tune", "run")["tune"]["winner"] is not None}


def count_claims(job: Job, runs: int, slowdown: float) -> Counter[str]:
    def run_once(number: int) -> dict[str, bool]:
        with tempfile.TemporaryDirectory() as folder:
            return job(Path(folder), FIRST_PORT + number, slowdown)

    with ThreadPoolExecutor(AT_ONCE) as pool:
        results = list(pool.map(run_once, range(runs)))
    counts: Counter[str] = Counter()
    for verdicts in results:
        counts.update({name: int(claimed) for name, claimed in verdicts.items()})
    runs_with_any = sum(any(verdicts.values()) for verdicts in results)
    print(
        f"     {job.__name__} at {slowdown}×, of {runs} runs: {dict(counts)}, any of them {runs_with_any}", flush=True
    )
    return counts


def main(names: list[str]) -> None:
    jobs = [job for job in (bench, gate, tune) if job.__name__ in names or not names]
    for job in jobs:
        false = max(count_claims(job, RUNS, 1).values())
        found = min(count_claims(job, RUNS // 2, TRUE_SLOWDOWN).values())
        require(false <= MOST_FALSE_VERDICTS * RUNS, f"{job.__name__}: a verdict was false in {false} of {RUNS} runs")
        require(
            found >= FEWEST_FINDS * (RUNS // 2), f"{job.__name__}: a true 1.3× found in {found} of {RUNS // 2} runs"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
