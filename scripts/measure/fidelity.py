"""`paceline verify` beside llama-perplexity's KL divergence, and on engines that are set up wrongly.

python -m scripts.measure.fidelity LLAMA_BIN_FOLDER F16_GGUF
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scripts.lib.processes import llama_server, require, summary_of

KINDS = ["q8_0", "q6_k", "q4_k_m", "q4_0", "q2_k"]
FAULTS = {
    "a RoPE base of 10,000": "--rope-freq-base 10000",
    "a Q4_0 KV cache": "-ctk q4_0 -ctv q4_0 -fa on",
}
TEXT = Path(__file__).parents[2] / "workload/src/invented/corpus.txt"


def run(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], stderr=subprocess.STDOUT, text=True)


def describe(entry: dict[str, Any]) -> str:
    low, high = entry["kl_interval"]
    return f"{entry['grade']}, {entry['top1']:.1%}, KL {entry['kl']:.4f} [{low:.4f}, {high:.4f}]"


def main(programs: Path, f16: str, folder: Path) -> None:
    server, perplexity = str(programs / "llama-server"), [programs / "llama-perplexity", "-t", 2, "-c", 512]
    with llama_server(server, f16, "") as baseline:
        summary_of("verify --quick", {"f16": baseline.url}, out=folder / "f16")

    def verify(gguf: str, flags: str = "") -> dict[str, Any]:
        with llama_server(server, gguf, flags) as engine:
            summary = summary_of(f"verify --quick --reference {folder / 'f16'}", {"other": engine.url})
        return dict(summary["fidelity"][0])

    again = verify(f16)
    require(again["grade"] == "same", f"f16 again: {describe(again)}")
    for fault, flags in FAULTS.items():
        entry = verify(f16, flags)
        require(entry["grade"] != "same", f"{fault}: {describe(entry)}")

    run(*perplexity, "-m", f16, "-f", TEXT, "--kl-divergence-base", folder / "logits")
    ours, theirs = {}, {}
    for kind in KINDS:
        run(programs / "llama-quantize", f16, folder / "model.gguf", kind)
        said = run(
            *perplexity, "-m", folder / "model.gguf", "--kl-divergence-base", folder / "logits", "--kl-divergence"
        )
        entry = verify(str(folder / "model.gguf"))
        ours[kind], theirs[kind] = entry["kl"], float(re.findall(r"Mean\s+KLD:\s+([\d.]+)", said)[0])
        print(f"     {kind}: {describe(entry)}; llama-perplexity {theirs[kind]:.4f}", flush=True)
    require(sorted(KINDS, key=ours.__getitem__) == sorted(KINDS, key=theirs.__getitem__), "the order is the same")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]), sys.argv[2], Path(name))
