"""How often `tune` finds the best of 24 noisy settings of the batching simulator, and how often it sees a gain in none."""

import json
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

from scripts.lib.processes import BINARY, require

RUNS, AT_ONCE, USERS, OUTPUT, PREFILL_MS = 20, 5, 8, 16, 1
SLOTS, STEPS_MS, STREAM_MS = [2, 4, 8], [4.4, 4.0, 3.9, 3.6], [0.5, 0.4]
WORK = f"--concurrency {USERS} --output-tokens {OUTPUT} --prompt-tokens 16 --positions 32"


def true_speed(slots: int, step: float, stream: float) -> float:
    return slots / (step + stream * slots + PREFILL_MS * slots / OUTPUT)


def crashes(step: float) -> bool:
    """The setting that would be fastest."""
    return step == min(STEPS_MS)


def run(job: str, seed: int, are_equal: bool) -> tuple[dict[str, Any], float]:
    port = 19000 + seed
    options = "--slots {slots} --step {step}ms --per-stream {stream}ms"
    if are_equal:
        options = "--slots 8 --step 4ms --per-stream 0.4ms # {slots} {step} {stream}"
    crash = "" if are_equal else f"$([ {{step}} = {min(STEPS_MS)} ] && echo --crash-after $(({{slots}} - 2)))"
    command = f"exec {BINARY} sim --listen 127.0.0.1:{port} --noise 0.02 --prefill {PREFILL_MS}ms {crash} {options}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "c.toml").write_text(
            f"[backends.sim]\nurl = '127.0.0.1:{port}'\ncommand = '{command}'\n"
            f"vary = {{ slots = {SLOTS}, step = {STEPS_MS}, stream = {STREAM_MS} }}\n"
        )
        if job == "bench":
            config = Path(folder, "c.toml")
            config.write_text(config.read_text().replace(f", {min(STEPS_MS)}]", "]"))
        began = time.monotonic()
        arguments = f"{job} -c c.toml --out out --seed {seed} {WORK}".split()
        subprocess.run([BINARY, *arguments], cwd=folder, capture_output=True, check=True)
        return json.loads(Path(folder, "out/summary.json").read_text())["tune"], time.monotonic() - began


def main() -> None:
    best = max(true_speed(*each) for each in product(SLOTS, STEPS_MS, STREAM_MS) if not crashes(each[1]))
    with ThreadPoolExecutor(AT_ONCE) as pool:
        grid = pool.submit(run, "bench", 2 * RUNS, False)
        unequal = list(pool.map(lambda seed: run("tune", seed, False), range(RUNS)))
        equal = list(pool.map(lambda seed: run("tune", seed, True), range(RUNS, 2 * RUNS)))
    winners = [tune["winner"]["settings"] for tune, _ in unequal if tune["winner"]]
    close = sum(true_speed(**settings) >= 0.97 * best for settings in winners)
    gains = sum(tune["best"] != tune["baseline"] for tune, _ in equal)
    slowest, whole = max(seconds for _, seconds in unequal), grid.result()[1]
    print(f"{close} close, {gains} false gains, {slowest:.0f} s against {whole:.0f} s")
    require(close >= 18, f"within 3% of the true best in {close} of {RUNS}")
    require(slowest <= whole / 2, f"at most {slowest:.0f} s, where a bench of all that run takes {whole:.0f} s")
    require(gains <= 1, f"a gain among equal settings in {gains} of {RUNS}")


if __name__ == "__main__":
    main()
