"""What the gateway and the bench cost, beside their peers. scripts/measure/overhead.sh installs those and runs this."""

import json
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from scripts.lib.bare_client import CHAT, connect, read_streams, request, round_trip
from scripts.lib.peers import NAMES, Proxy, proxy
from scripts.lib.processes import BINARY, start

ROUNDS = int(os.environ.get("ROUNDS", "5"))
COMPLETIONS = "/v1/completions"
SMALL_CHAT = {"model": "sim", "max_tokens": 8, "messages": [{"role": "user", "content": "word " * 190}]}
LONG_ARRAY = {"model": "sim", "max_tokens": 1, "prompt": random.Random(1).choices(range(100, 32_000), k=32_768)}
STEADY = "sim --dialect vllm --ttft 50ms --itl 10ms"
Samples = dict[str, list[float]]


def show(title: str, samples: Samples) -> None:
    """Each one's median and range over the rounds, and Paceline's ratio to it, round by round."""

    def spread(values: list[float]) -> str:
        return f"{median(values):8.2f} ({min(values):.2f} to {max(values):.2f})"

    print(title)
    for name, values in samples.items():
        ratios = [ours / theirs for ours, theirs in zip(samples["paceline"], values, strict=False)]
        print(f"  {name:16}{spread(values):34}", f"paceline/this {spread(ratios)}" * (name != "paceline"), flush=True)


def in_turns(contenders: dict[str, Proxy], measure: Callable[[Proxy], float]) -> Samples:
    samples: Samples = {name: [] for name in contenders}
    for number in range(ROUNDS):
        names = list(contenders)
        for name in names[number % len(names) :] + names[: number % len(names)]:
            samples[name].append(measure(contenders[name]))
    return samples


def hammer(url: str, body: dict[str, Any], connections: int, seconds: int) -> int:
    """Returns how many requests were answered."""
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(
            f'wrk.method = "POST"\nwrk.headers["content-type"] = "application/json"\nwrk.body = [=[{json.dumps(body)}]=]'
        )
        script.flush()
        output = subprocess.check_output(
            ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "-s", script.name, url], text=True
        )
    counted = re.search(r"(\d+) requests in", output)
    if not counted or "Non-2xx" in output:
        raise RuntimeError(f"{url}: {output}")
    return int(counted[1])


def cpu_each(work: Callable[[str], int]) -> Callable[[Proxy], float]:
    def measure(proxy: Proxy) -> float:
        before, count = proxy.cpu_seconds(), work(proxy.url)
        return (proxy.cpu_seconds() - before) / count * 1e6

    return measure


def percentile(values: list[float], rank: int) -> float:
    return quantiles(values, n=100, method="inclusive")[rank - 1]


def added_latency(urls: dict[str, str], direct: str) -> None:
    """One request at a time, to each in turn, with a pause that lets the threads go to sleep."""
    message, added = request(CHAT, SMALL_CHAT), {rank: Samples({name: [] for name in urls}) for rank in [50, 99]}
    for _ in range(ROUNDS):
        connections = {name: connect(url) for name, url in (urls | {"direct": direct}).items()}
        times: Samples = {name: [] for name in connections}
        for _ in range(1000):
            for name in random.sample(list(connections), len(connections)):
                time.sleep(0.0005)
                times[name].append(round_trip(connections[name], message) * 1e6)
        for rank, samples in added.items():
            for name in urls:
                samples[name].append(percentile(times[name], rank) - percentile(times["direct"], rank))
    for rank, samples in added.items():
        show(f"µs added at light load, p{rank}", samples)


def proxies() -> None:
    with proxy("mock") as engine, ExitStack() as stack:
        running = {name: stack.enter_context(proxy(name, engine.url)) for name in NAMES}
        show("MiB resident when idle", {name: [proxy.memory_mib()] for name, proxy in running.items()})
        show(
            "CPU µs per 1 KB chat request",
            in_turns(running, cpu_each(lambda url: hammer(url + CHAT, SMALL_CHAT, 32, 2))),
        )
        added_latency({name: proxy.url for name, proxy in running.items()}, engine.url)
        # vllm-router is the cheaper of the two routers per request.
        del running["sglang-router"]
        show(
            "CPU µs per 32k-token array",
            in_turns(running, cpu_each(lambda url: hammer(url + COMPLETIONS, LONG_ARRAY, 4, 1))),
        )
    with start(STEADY) as sim, ExitStack() as stack:
        running = {name: stack.enter_context(proxy(name, sim.url)) for name in NAMES}
        message = request(CHAT, SMALL_CHAT | {"stream": True, "max_tokens": 250})
        show(
            "CPU µs per streamed event",
            in_turns(running, cpu_each(lambda url: read_streams(url, message, 100, 100).events)),
        )


def bench(url: str, arguments: str, folder: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    command = f"bench --backend a={url} --rounds 1 --warmup 0 --out {folder}/run {arguments}"
    subprocess.run([BINARY, *command.split()], check=True, capture_output=True)
    lines = Path(f"{folder}/run/requests.jsonl").read_text().splitlines()
    return json.loads(Path(f"{folder}/run/summary.json").read_text()), [json.loads(line) for line in lines]


def memory() -> None:
    with proxy("mock") as engine, start(f"serve --backend a={engine.url}") as gateway:
        sent, levels = 0, []
        while sent < 1_000_000:
            sent += hammer(gateway.url + CHAT, SMALL_CHAT, 32, 10)
            levels.append(f"{gateway.memory_mib():.1f} at {sent}")
        print("gateway MiB by requests served:", ", ".join(levels))
    with start("sim --ttft 50ms --itl 1s") as sim, start(f"serve --backend a={sim.url}") as gateway:
        message = request(COMPLETIONS, {"prompt": "word " * 190, "stream": True, "max_tokens": 10})
        # Each takes two of the gateway's files.
        count = min(10_000, resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 2 - 20)
        events = read_streams(gateway.url, message, count, count).events
        print(f"gateway with {count} streams: {events} events, {gateway.memory_mib('VmHWM'):.0f} MiB at most")


def clients() -> None:
    """64 streams, 384 requests of 200 tokens, and a true TTFT of 50 ms."""
    home, first_request = os.environ["ENGINES_HOME"], []

    def ours(url: str, folder: str) -> list[float]:
        began = time.time()
        _, records = bench(url, "--concurrency 64 --requests 384 --output-tokens 200", folder)
        first_request.append(min(datetime.fromisoformat(it["started_at"]).timestamp() for it in records) - began)
        return [record["ttft_ms"] for record in records]

    def bare(url: str, _: str) -> list[float]:
        body = {"model": "sim", "prompt": "word " * 128, "stream": True, "max_tokens": 200}
        return read_streams(url, request(COMPLETIONS, body), 64, 384).ttfts_ms

    def aiperf(url: str, folder: str) -> list[float]:
        options = (
            f"profile -m sim --url {url} --endpoint-type completions --streaming --tokenizer {home}/smol --ui none"
        )
        options += f" --concurrency 64 --request-count 384 --isl 128 --osl 200 --artifact-dir {folder}"
        options += " --no-gpu-telemetry --no-server-metrics"
        subprocess.run([f"{os.environ['PEERS']}/aiperf/bin/aiperf", *options.split()], check=True, capture_output=True)
        lines = Path(f"{folder}/profile_export.jsonl").read_text().splitlines()
        return [json.loads(line)["metrics"]["time_to_first_token"]["value"] for line in lines]

    def vllm(url: str, folder: str) -> list[float]:
        program = (
            "from vllm.benchmarks.serve import *; from vllm.utils.argparse_utils import FlexibleArgumentParser as P"
        )
        program += "; parser = P(); add_cli_args(parser); main(parser.parse_args())"
        options = f"--base-url {url} --model sim --tokenizer {home}/smol --max-concurrency 64 --num-prompts 384"
        options += " --dataset-name random --random-input-len 128 --random-output-len 200 --disable-tqdm"
        options += f" --save-result --save-detailed --result-filename {folder}/result.json"
        command = [f"{home}/vllm/bin/python", "-c", program, *options.split()]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"VLLM_TARGET_DEVICE": "cpu"})
        return [ttft * 1e3 for ttft in json.loads(Path(f"{folder}/result.json").read_text())["ttfts"]]

    results: dict[str, Samples] = {title: {} for title in ["TTFT p50, ms", "TTFT p99, ms", "CPU seconds"]}
    contenders = {"paceline": ours, "bare reader": bare, "AIPerf": aiperf, "vllm bench serve": vllm}
    with start(STEADY) as engine:
        # Each Python tool takes a minute, so they have one round.
        for name in [*contenders, *["bare reader", "paceline"] * (ROUNDS // 2)]:
            with tempfile.TemporaryDirectory() as folder:
                before, ttfts = sum(os.times()[:4]), contenders[name](engine.url, folder)
            figures = [percentile(ttfts, 50), percentile(ttfts, 99), sum(os.times()[:4]) - before]
            for samples, figure in zip(results.values(), figures, strict=True):
                samples.setdefault(name, []).append(figure)
    for title, samples in results.items():
        show(title, samples)
    show("seconds to the first request", {"paceline": first_request})


def scale() -> None:
    for timing, load in [
        ("--ttft 50ms --itl 1s", "--concurrency 10000 --requests 10000 --output-tokens 10"),
        ("--ttft 50ms --itl 10ms", "--rate 1000 --duration 10s --output-tokens 8"),
    ]:
        with start(f"sim {timing}") as engine, tempfile.TemporaryDirectory() as folder:
            summary, records = bench(engine.url, load, folder)
        starts = [datetime.fromisoformat(record["started_at"]).timestamp() for record in records]
        first_end = min(began + record["e2e_ms"] / 1e3 for began, record in zip(starts, records, strict=True))
        print(
            f"bench {load}: {summary['results'][0]['exact']} exact of {len(records)},",
            f"{sum(began < first_end for began in starts)} open before the first ended,",
            f"p99 send lag {percentile([record['lag_ms'] for record in records], 99):.2f} ms,",
            f"warnings: {[warning['kind'] for warning in summary['warnings']]}",
        )


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    parts = {part.__name__: part for part in [proxies, memory, clients, scale]}
    for name in sys.argv[1:] or parts:
        parts[name]()
