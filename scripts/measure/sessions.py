"""Checks of agents' sessions that need time or real engines.

python -m scripts.measure.sessions scale
scripts/engines.sh llama -- python -m scripts.measure.sessions caches WEKA_TRACE SCALE
scripts/engines.sh llama,llama-2 -- python -m scripts.measure.sessions capture

The last needs a GGUF_FILE whose tool calls llama.cpp parses, such as Granite 3.1 with Granite 4's template.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import Any

import anthropic
from anthropic.types import MessageParam, ToolParam, ToolResultBlockParam

from scripts.lib.processes import BINARY, backends, real_engines, require, start, summary_of

ENGINES_HOME = Path(os.environ.get("ENGINES_HOME", "~/.cache/paceline/engines")).expanduser()
READ_FILE: ToolParam = {
    "name": "read_file",
    "description": "Returns the text of a file of the project.",
    "input_schema": {"type": "object", "properties": {"path": {"enum": ["a.py", "b.py"]}}, "required": ["path"]},
}


def long_session() -> str:
    """It has 45 turns, as the public traces' median does, and its prompts grow from 100,000 tokens."""
    requests = []
    for turn in range(45):
        tokens = 100_000 + 650 * turn
        hashes = list(range(tokens // 64))
        requests.append({"t": 3 * turn, "in": tokens, "out": 200, "hash_ids": hashes, "api_time": 2, "think_time": 1})
    return json.dumps({"block_size": 64, "hash_id_scope": "local", "requests": requests}, separators=(",", ":"))


def scale() -> None:
    with tempfile.TemporaryDirectory() as name, start("sim --dialect vllm --ttft 50ms --itl 10ms") as engine:
        folder = Path(name)
        trace = folder / "sessions.jsonl"
        # Line by line, since a child's peak memory starts from its parent's.
        with trace.open("w") as file:
            file.writelines([f"{long_session()}\n"] * 1000)
        command = f"bench --file {trace} --concurrency 64 --duration 30s --rounds 1 --warmup 0 --positions 0"
        began = time.time()
        subprocess.run([BINARY, *command.split(), f"--backend=a={engine.url}", f"--out={folder}/run"], check=True)

        first = json.loads((folder / "run/uncounted.jsonl").read_text().splitlines()[0])
        delay = datetime.fromisoformat(first["started_at"]).timestamp() - began
        require(delay < 5, f"1,000 sessions in {trace.stat().st_size / 1e6:.0f} MB start after {delay:.1f} s")
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        [result] = json.loads((folder / "run/summary.json").read_text())["results"]
        require(result["exact"] == result["requests"], f"all {result['requests']} turns are exact")
        require(peak < 500, f"64 at once take {peak:.0f} MiB")
        require(result["lag_ms"]["p99"] < 10, f"their lag in ms is {result['lag_ms']}")


def show(summary: dict[str, Any]) -> None:
    for result in summary["results"]:
        print(
            f"{result['backend']}: {result['exact']} of {result['requests']} exact,",
            f"hit rate {result['cache_hit_rate']} of {result['cache_hit_rate_possible']},",
            f"later turns' TTFT {result['later_turn_ttft_ms']['p50']} ms, session {result['session_ms']['p50']} ms",
        )
    for warning in summary["warnings"]:
        print("warning:", warning["message"])


def caches(trace: str, factor: str) -> None:
    ours = f"local --weights {ENGINES_HOME}/smol-f16.gguf --model smol"
    with start(ours) as bundled, start(f"{ours} --no-prefix-cache") as uncached:
        urls = real_engines() | {"bundled": bundled.url, "uncached": uncached.url}
        flags = f"--file {Path(trace).resolve()} --scale {factor} --max-wait 10ms --rounds 2 --warmup 1 --positions 0"
        summary = summary_of(f"bench {flags}", urls)
    show(summary)
    require(all(result["exact"] == result["requests"] for result in summary["results"]), "every length is exact")


def work_as_an_agent(url: str, task: str) -> None:
    client = anthropic.Anthropic(base_url=url, api_key="key")
    messages: list[MessageParam] = [{"role": "user", "content": task}]
    for _ in range(3):
        reply = client.messages.create(
            model="smol", max_tokens=48, tools=[READ_FILE], messages=messages, extra_body={"temperature": 0}
        )
        calls = [block for block in reply.content if block.type == "tool_use"]
        require(calls or len(messages) > 1, f"the model's reply has {len(calls)} tool call(s)")
        time.sleep(0.2)
        text = f"def add(a, b):\n    return a + b  # as of step {len(messages)}\n" * 4
        messages.append({"role": "assistant", "content": reply.content})
        results: list[ToolResultBlockParam] = [
            {"type": "tool_result", "tool_use_id": call.id, "content": text} for call in calls
        ]
        messages.append({"role": "user", "content": results or "Go on."})


def capture() -> None:
    engines = real_engines()
    for lengths_only in ["false", "true"]:
        config = f"capture = {{ path = 'seen.jsonl', lengths_only = {lengths_only} }}\n"
        with start("serve -c config.toml", config + backends({"llama": engines["llama"]})) as gateway:
            work_as_an_agent(gateway.url, "Use the read_file tool to read a.py, then b.py, and then a.py again.")
            time.sleep(1)
            summary = summary_of(f"bench --file {gateway.folder}/seen.jsonl --rounds 3 --warmup 1", engines)
        show(summary)
        [later] = [each for each in summary["comparisons"] if each["metric"] == "later_turn_ttft_p50"]
        require(later["verdict"] != "not-comparable", f"lengths_only = {lengths_only}: {later['sentence']}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["scale"]:
            scale()
        case ["caches", path, factor]:
            caches(path, factor)
        case ["capture"]:
            capture()
        case _:
            raise SystemExit(__doc__)
