"""The bundled engine's prefill and decode by the length of the prompt, beside llama.cpp's with and without flash attention.

python -m scripts.measure.depth LLAMA_SERVER GGUF [ROUNDS]

LLAMA_SERVER must have been built for this CPU.
"""

import sys
from pathlib import Path
from typing import Any

from scripts.lib.processes import llama_server, start, summary_of

LENGTHS = [128, 2048, 7680]
OUTPUT_TOKENS = 48
PEERS = ["on", "off"]


def cell(results: list[dict[str, Any]], tokens: int, time: str) -> str:
    """Against whichever setting of llama.cpp is faster at this."""
    speeds = {result["backend"]: 1e3 * tokens / result[time]["p50"] for result in results}
    ours, peer = speeds["bundled"], max(PEERS, key=speeds.__getitem__)
    return f"{ours:.0f} / {speeds[peer]:.0f} (`-fa {peer}`): {ours / speeds[peer]:.2f}× | {speeds['q8_0']:.0f}"


def main(program: str, gguf: str, rounds: str = "3") -> None:
    ours = f"local --weights {Path(gguf).resolve()} --threads 2"
    with (
        llama_server(program, gguf, "-np 1 -c 8192 -fa on") as on,
        llama_server(program, gguf, "-np 1 -c 8192 -fa off") as off,
        start(ours) as bundled,
        start(f"{ours} --kv-dtype q8_0") as small,
    ):
        urls = {"on": on.url, "off": off.url, "bundled": bundled.url, "q8_0": small.url}
        print("| prompt | prefill, ours / llama.cpp's | with a Q8_0 cache | decode | with a Q8_0 cache |")
        for length in LENGTHS:
            work = f"--prompt-tokens {length} --output-tokens {OUTPUT_TOKENS} --requests 1 --rounds {rounds}"
            results = summary_of(f"bench --model m --positions 0 --warmup {int(length < 1000)} {work}", urls)["results"]
            print(f"| {length} | {cell(results, length, 'ttft_ms')} | {cell(results, 1, 'tpot_ms')} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
