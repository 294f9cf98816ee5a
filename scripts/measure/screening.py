"""How often `tune` names the three of ten settings that matter on the batching simulator, and finds their best values."""

import json
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from scripts.lib.processes import BINARY, require

RUNS, AT_ONCE, BUDGET_S = 20, 5, 120
WORK = "--concurrency 8 --output-tokens 16 --prompt-tokens 16 --positions 32"
# The first value of each is the baseline's. Two of the changes help, and one hurts.
THAT_MATTER = {"slots": [4, 8], "step": [5.0, 4.0], "stream": [0.3, 0.6]}
BEST = {"slots": 8, "step": 4.0, "stream": 0.3}
IDLE = [f"idle{number}" for number in range(7)]


def run(seed: int) -> tuple[dict[str, Any], float]:
    options = "--noise 0.02 --slots {slots} --step {step}ms --per-stream {stream}ms"
    unused = " ".join(f"{{{name}}}" for name in IDLE)
    vary = THAT_MATTER | {name: [0, 1] for name in IDLE}
    lines = [
        "[backends.sim]",
        f"command = 'exec {BINARY} sim --listen 127.0.0.1:{{port}} {options} # {unused}'",
        *(f"vary.{name} = {values}" for name, values in vary.items()),
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "c.toml").write_text("\n".join(lines))
        began = time.monotonic()
        arguments = f"tune -c c.toml --out out --seed {seed} --budget {BUDGET_S}s {WORK}".split()
        subprocess.run([BINARY, *arguments], cwd=folder, capture_output=True, check=True)
        return json.loads(Path(folder, "out/summary.json").read_text())["tune"], time.monotonic() - began


def named(tune: dict[str, Any]) -> set[str]:
    measured = [effect for effect in tune["effects"] if effect["interval"]]
    return {effect["setting"] for effect in measured if not effect["interval"][0] <= 1 <= effect["interval"][1]}


def is_best(tune: dict[str, Any]) -> bool:
    """Any other combination is more than 3% slower."""
    return bool(tune["winner"]) and BEST.items() <= tune["winner"]["settings"].items()


def main() -> None:
    with ThreadPoolExecutor(AT_ONCE) as pool:
        runs = list(pool.map(run, range(RUNS)))
    for tune, seconds in runs:
        print(f"{seconds:.0f} s, {len(tune['candidates'])} tried, named {sorted(named(tune))}, best: {is_best(tune)}")
    right = sum(named(tune) == set(THAT_MATTER) and is_best(tune) for tune, _ in runs)
    slowest = max(seconds for _, seconds in runs)
    require(right >= 18, f"just the three are named, and the best is found, in {right} of {RUNS}")
    require(slowest <= BUDGET_S, f"the slowest took {slowest:.0f} s of its {BUDGET_S}")


if __name__ == "__main__":
    main()
