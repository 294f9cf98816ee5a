"""Rounds of one request per user, against one stretch twenty times as long.

python -m scripts.measure.steady_state [LLAMA_SERVER GGUF]
"""

import sys

from scripts.lib.processes import llama_server, require, start, summary_of

# Prefills of 5 and 12 ms on average. Were they all alike, TTFT would take a few values only, and its p90 jump.
SIMULATED = {
    "quick prefill": "--per-prompt-token 78us --step 1ms --per-stream 500us",
    "quick batches": "--per-prompt-token 187us --step 7ms --per-stream 30us",
}
PROFILE = "[workload]\nprompt_tokens = { min = 8, max = 120 }\noutput_tokens = { min = 8, max = 120 }"


def compare(name: str, url: str, users: int, limits: dict[str, float]) -> None:
    def figures(flags: str) -> dict[str, float]:
        summary = summary_of(f"bench profile.toml --concurrency {users} {flags}", {"engine": url}, PROFILE)
        result = summary["results"][0]
        kinds = {warning["kind"] for warning in summary["warnings"]} - {"few-samples"}
        require(not kinds, f"{name}, {flags}: no warning {kinds or ''}")
        return {"tokens/s": result["output_tokens_per_s"], "TTFT p90": result["ttft_ms"]["p90"]}

    cold, short = figures(f"--requests {users} --burst"), figures(f"--requests {users}")
    long = figures(f"--requests {20 * users} --rounds 1")
    for figure, truth in long.items():
        error = short[figure] / truth - 1
        seen = f"{short[figure]:.0f} against {truth:.0f} ({error:+.1%}); {cold[figure]:.0f} as a cold burst"
        require(abs(error) <= limits.get(figure, float("inf")), f"{name}, {figure}: {seen}")


def main() -> None:
    for name, costs in SIMULATED.items():
        with start(f"sim {costs}") as engine:
            compare(name, engine.url, 32, {"tokens/s": 0.03, "TTFT p90": 0.2})
    if len(sys.argv) < 3:
        print("no llama-server and GGUF were given, so llama.cpp is not measured")
        return
    with llama_server(sys.argv[1], sys.argv[2], "-np 8 -c 8192") as engine:
        compare("llama.cpp", engine.url, 8, {"tokens/s": 0.1})


if __name__ == "__main__":
    main()
