"""The bundled engine beside llama.cpp, on the same GGUFs with two threads each.

python -m scripts.measure.bundled_engine LLAMA_SERVER GGUF...

LLAMA_SERVER must have been built for this CPU. A distribution's build may have no AVX at all.
"""

import sys
from pathlib import Path
from typing import Any

from scripts.lib.processes import llama_server, start, summary_of

KV_CACHE_MIB = 64
MEASURES = {
    "one stream": ("--prompt-tokens 16 --output-tokens 64 --requests 1", "output_tokens_per_s"),
    "eight streams": (
        "--prompt-tokens 16 --output-tokens 32 --requests 8 --concurrency 8 --burst",
        "output_tokens_per_s",
    ),
    "prefill": ("--prompt-tokens 512 --output-tokens 1 --requests 1", "prompt_tokens_per_s"),
}


def cell(summary: dict[str, Any], figure: str) -> str:
    theirs, ours = (result[figure] for result in summary["results"])
    paired = next(it for it in summary["comparisons"] if it["metric"] == "requests_per_s")
    if paired["verdict"] == "not-comparable":
        raise SystemExit(paired["sentence"])
    low, high = paired["interval"]
    return f"{ours:.0f} / {theirs:.0f}: {paired['ratio']:.2f}× [{low:.2f}, {high:.2f}]"


def row(program: str, gguf: Path) -> list[str]:
    ours = f"local --weights {gguf} --threads 2 --kv-cache-mib {KV_CACHE_MIB}"
    with llama_server(program, str(gguf), "-np 8 -c 8192 -lv 4") as llama, start(ours) as bundled:
        if "AVX2 = 1" not in llama.log() and "NEON = 1" not in llama.log():
            raise SystemExit(f"{program} was built without AVX2, so it is no yardstick")
        urls = {"llama.cpp": llama.url, "bundled": bundled.url}
        cells = [
            cell(summary_of(f"bench --model m --warmup 1 {flags}", urls), figure) for flags, figure in MEASURES.values()
        ]
        beyond = bundled.memory_mib("VmHWM") - gguf.stat().st_size / 2**20 - KV_CACHE_MIB
        return [gguf.name, *cells, f"{beyond:.0f}"]


def main() -> None:
    if len(sys.argv) < 3:
        raise SystemExit(__doc__)
    print("| tokens/s, ours / llama.cpp's |", " | ".join(MEASURES), "| MiB beyond the file and KV cache |")
    for gguf in sys.argv[2:]:
        print("|", " | ".join(row(sys.argv[1], Path(gguf).resolve())), "|", flush=True)


if __name__ == "__main__":
    main()
