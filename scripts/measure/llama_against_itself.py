"""A llama.cpp command against itself ten times, and then Q8_0 against F16.

python -m scripts.measure.llama_against_itself LLAMA_SERVER F16_GGUF Q8_0_GGUF
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scripts.lib.processes import BINARY, free_address, require
from scripts.measure.false_verdicts import HEADLINE_METRICS

RUNS = 10
WORK = "--requests 3 --prompt-tokens 8 --output-tokens 32 --warmup 1 --positions 0"


def headline_comparisons(server: str, ggufs: list[str]) -> list[dict[str, Any]]:
    address = free_address()
    port = address.split(":")[1]
    config = ""
    for name, gguf in zip("ab", ggufs, strict=True):
        command = f"exec {server} -m {Path(gguf).resolve()} -t 2 -c 2048 --port {port}"
        config += f"[backends.{name}]\nurl = '{address}'\nmodel = 'smol'\ncommand = '{command}'\n"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.toml").write_text(config)
        arguments = f"bench -c config.toml --out run {WORK}".split()
        subprocess.run([BINARY, *arguments], cwd=folder, capture_output=True, check=True)
        comparisons = json.loads(Path(folder, "run/summary.json").read_text())["comparisons"]
    return [comparison for comparison in comparisons if comparison["metric"] in HEADLINE_METRICS]


def main(server: str, f16: str, q8_0: str) -> None:
    clean_runs = 0
    for _ in range(RUNS):
        outcomes = [comparison["outcome"] for comparison in headline_comparisons(server, [q8_0, q8_0])]
        print("    ", *outcomes, flush=True)
        clean_runs += set(outcomes) <= {"equal", "too-noisy"}
    require(clean_runs >= RUNS - 1, f"no difference on any headline metric in {clean_runs} of {RUNS} runs")

    throughput = headline_comparisons(server, [f16, q8_0])[-1]
    require(throughput["outcome"] in ("better", "worse"), throughput["sentence"])


if __name__ == "__main__":
    main(*sys.argv[1:])
