"""Our medians beside AIPerf's, on one llama.cpp at concurrency 1.

The engine has a core to itself, since AIPerf's processes would otherwise slow it down.

pip install aiperf==0.13.0
GGUF_KIND=q8_0 LLAMA_ARGS='-t 1' taskset -c 0 scripts/engines.sh llama -- taskset -c 1 python -m scripts.measure.check_aiperf
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from scripts.lib.processes import BINARY, real_engines, require

METRICS = {"ttft_ms": "time_to_first_token", "tpot_ms": "inter_token_latency", "e2e_ms": "request_latency"}


def main() -> None:
    url = real_engines()["llama"]
    ours = f"bench --backend llama={url} --prompt-tokens 64 --output-tokens 16 --rounds 1 --requests 8 --warmup 1"
    theirs = f"profile -m smol --url {url} --endpoint-type completions --streaming --isl 64 --osl 16 --request-count 8"
    theirs += f" --tokenizer {os.environ['ENGINE_MODEL']} --use-server-token-count --concurrency 1 --ui none"
    theirs += " --extra-inputs ignore_eos:true --extra-inputs temperature:0 --no-gpu-telemetry --no-server-metrics"
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(2):
            for program, arguments in [
                (BINARY, f"{ours} --out ours{turn}"),
                (
                    str(Path(sys.executable).with_name("aiperf")),
                    f"{theirs} --random-seed {turn} --artifact-dir theirs{turn}",
                ),
            ]:
                subprocess.run([program, *arguments.split()], cwd=folder, check=True, capture_output=True)
        records, exports = (
            [json.loads(line) for file in Path(folder).glob(pattern) for line in file.read_text().splitlines()]
            for pattern in ["ours*/requests.jsonl", "theirs*/profile_export.jsonl"]
        )
    pairs = {
        name: (
            round(median(it[name] for it in records), 1),
            round(median(it["metrics"][key]["value"] for it in exports), 1),
        )
        for name, key in METRICS.items()
    }
    require(all(abs(a / b - 1) < 0.05 for a, b in pairs.values()), f"medians, ours and AIPerf's: {pairs}")


if __name__ == "__main__":
    main()
