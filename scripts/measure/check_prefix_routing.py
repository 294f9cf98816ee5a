"""`prefix` against `round-robin` on two real llama.cpp servers, and a capture replayed on both.

scripts/engines.sh llama,llama-2 -- python -m scripts.measure.check_prefix_routing
"""

import json
import random
import subprocess
import time

import openai

from scripts.lib.processes import BINARY, Server, backends, real_engines, require, start

TOPICS, QUESTIONS = 7, 4


def cached_share(gateway: Server) -> float:
    """Asks about each of several long system prompts in turn, as separate users would."""
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none")
    # New each time, so that one policy does not warm the caches for the next.
    systems = [f"Case {random.getrandbits(40)}. " + "Answer briefly and plainly. " * 30 for _ in range(TOPICS)]
    cached = total = 0
    for question in range(QUESTIONS):
        for system in systems:
            usage = client.chat.completions.create(
                model="smol",
                messages=[{"role": "system", "content": system}, {"role": "user", "content": f"What is {question}+1?"}],
                max_tokens=4,
            ).usage
            assert usage and usage.prompt_tokens_details
            cached += usage.prompt_tokens_details.cached_tokens or 0
            total += usage.prompt_tokens
    return cached / total


def replay(gateway: Server) -> None:
    time.sleep(0.2)
    command = [BINARY, "bench", "-c", "config.toml", "--file", "capture.jsonl", "--out", "run"]
    subprocess.run([*command, "--replay", "0.5", "--rounds", "1", "--warmup", "0"], cwd=gateway.folder, check=True)
    results = json.loads((gateway.folder / "run/summary.json").read_text())["results"]
    exact = [result["exact"] for result in results]
    require(exact == [TOPICS * QUESTIONS] * 2, f"the capture replays exactly on both: {exact}")


def main() -> None:
    shares = {}
    for policy in ["round-robin", "prefix"]:
        config = f"[capture]\npath = 'capture.jsonl'\n[models.smol]\npolicy = '{policy}'\n{backends(real_engines())}"
        with start("serve -c config.toml", config) as gateway:
            shares[policy] = round(cached_share(gateway), 3)
            if policy == "round-robin":
                replay(gateway)
    require(shares["prefix"] > shares["round-robin"], f"share of prompt tokens cached: {shares}")


if __name__ == "__main__":
    main()
