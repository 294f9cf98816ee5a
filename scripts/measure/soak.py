"""The gateway under faults and load, on loopback. Linux only; about five minutes on two cores.

cargo build --release && pip install aiohttp && python -m scripts.measure.soak [SCENARIO...]
"""

import asyncio
import json
import os
import random
import resource
import signal
import statistics
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Any

import aiohttp

from scripts.lib.processes import Server, backends, free_address, require, start

PLAIN = "engine = 'openai'\nmodel = 'sim'"
LOGGED = "request_log = 'log.jsonl'\n"
JSON = {"content-type": "application/json"}
Session = aiohttp.ClientSession


def stream(tokens: int) -> dict[str, Any]:
    return {"prompt": "a b c", "max_tokens": tokens, "stream": True}


async def repeat(total: int, at_once: int, job: Callable[[], Awaitable[None]]) -> None:
    remaining = iter(range(total))

    async def work() -> None:
        for _ in remaining:
            await job()

    await asyncio.gather(*(work() for _ in range(at_once)))


async def metric(session: Session, server: Server, name: str) -> float:
    async with session.get(f"{server.url}/metrics") as reply:
        lines = (await reply.text()).splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def records(gateway: Server) -> list[dict[str, Any]]:
    gateway.process.terminate()
    gateway.process.wait()
    return [json.loads(line) for line in (gateway.folder / "log.jsonl").read_text().splitlines()]


async def kills(session: Session) -> None:
    """One of two backends is killed and restarted again and again under 100,000 streams."""
    total, tokens, address = 100_000, 4, free_address()
    endings: Counter[str] = Counter()
    with start("sim --ttft 2ms --itl 2ms") as steady:
        config = LOGGED + "[health]\ninterval = '100ms'\n" + backends({"victim": address, "steady": steady.url}, PLAIN)
        with start("serve -c config.toml", config) as gateway:

            async def request() -> None:
                async with session.post(f"{gateway.url}/v1/completions", json=stream(tokens)) as reply:
                    events = (await reply.read()).split(b"\n\n")[:-1]
                if reply.status != 200 or events[-1] != b"data: [DONE]":
                    endings["failed"] += 1
                elif events[-2].startswith(b'data: {"error"'):
                    endings["error event" if len(events) > 2 else "failed"] += 1
                else:
                    endings["whole" if len(events) == tokens + 2 else "failed"] += 1

            load, killed = asyncio.create_task(repeat(total, 64, request)), 0
            while not load.done():
                with start(f"sim --ttft 2ms --itl 2ms --listen {address}"):
                    await asyncio.sleep(random.uniform(0.3, 1))
                killed += 1
                await asyncio.sleep(0.2)
            await load
            log = records(gateway)
    final = Counter({record["request_id"]: record["outcome"] for record in sorted(log, key=is_retry)}.values())
    retried = sum(map(is_retry, log))
    require(endings["failed"] == 0 < endings["error event"], f"{killed} kills: {dict(endings)}, {retried} retried")
    require(len(log) - retried == total and final["ok"] == endings["whole"], f"the records add up: {dict(final)}")


def is_retry(record: dict[str, Any]) -> bool:
    return "retry" in record


async def hangs(session: Session) -> None:
    """Beside a sound backend, one passes its checks and then hangs, or fails every request."""
    for fault, most_lost in [("hang", 0.01), ("server-error", 0.0)]:
        with start("sim --ttft 5ms --itl 2ms") as sound, start(f"sim --fault {fault}") as faulty:
            config = LOGGED + "[timeouts]\nfirst_token = '3s'\n"
            config += "[models.sim]\npolicy = 'round-robin'\n" + backends({"a": faulty.url, "b": sound.url}, PLAIN)
            with start("serve -c config.toml", config) as gateway:

                async def request() -> None:
                    async with session.post(f"{gateway.url}/v1/completions", json=stream(4)) as reply:
                        await reply.read()

                await repeat(10_000, 16, request)
                log = records(gateway)
        sent, whole = sum(it["backend"] == "a" for it in log), sum(it["outcome"] == "ok" for it in log)
        claim = f"{fault}: it got {sent} of 10,000 requests, and {whole} came whole"
        require(sent < 100 and whole >= 10_000 * (1 - most_lost), claim)


async def misbehaves(session: Session) -> None:
    """One client holds whole replies, hangs up, and sends what is forbidden or fails. The others see no change."""

    async def others(gateway: Server) -> tuple[float, float]:
        answered: Counter[str] = Counter()
        times = []

        async def request() -> None:
            began = time.monotonic()
            async with session.post(f"{gateway.url}/v1/completions", json=stream(4)) as reply:
                whole = reply.status == 200 and b'"error"' not in await reply.read()
            answered[reply.headers["x-paceline-backend"] if whole else "failed"] += 1
            times.append(time.monotonic() - began)

        await repeat(2000, 8, request)
        require(not answered["failed"], f"the others' requests went to {dict(answered)}")
        return answered["a"] / len(times), statistics.quantiles(times, n=100)[98]

    async def misbehave(gateway: Server, prompt: str, patience: float) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    url, pin = f"{gateway.url}/v1/completions", {"x-paceline-backend": "a"}
                    async with session.post(url, json={"prompt": prompt}, headers=pin) as reply:
                        await reply.read()
            await asyncio.sleep(0.02)

    ways = [("!hang", 9.0), ("!hang", 1.3), ("!forbidden", 9.0), ("!server-error", 9.0)]
    with start("sim --ttft 20ms --itl 5ms") as first, start("sim --ttft 20ms --itl 5ms") as second:
        config = "[models.sim]\npolicy = 'round-robin'\n" + backends({"a": first.url, "b": second.url}, PLAIN)
        with start("serve -c config.toml", config) as gateway:
            _, usual_p99 = await others(gateway)
            troubles = [asyncio.create_task(misbehave(gateway, *way)) for way in ways * 3]
            await asyncio.sleep(3)
            share, p99 = await others(gateway)
            for trouble in troubles:
                trouble.cancel()
            require("ejected" not in gateway.log(), "no backend was ejected")
    require(abs(share - 0.5) < 0.03, f"the backend that it picked on kept {share:.1%} of them")
    require(p99 < 1.5 * usual_p99, f"their p99 is {p99 * 1e3:.0f} ms, and was {usual_p99 * 1e3:.0f} ms")


async def peaks(session: Session) -> None:
    """Large bodies at once take no more than `buffered_bytes`, here 256 MiB, and as much again."""
    settings = "[limits]\nbuffered_bytes = 268435456\n[models.sim]\ntokenizer = 'HuggingFaceTB/SmolLM2-135M-Instruct'\n"
    ids = b'{"max_tokens":1,"prompt":[' + b"1000," * 6_000_000 + b"1]}"
    text = json.dumps({"max_tokens": 1, "prompt": "word " * 200_000}).encode()
    for name, body, count in [("30 MB of ids", ids, 8), ("1 MB of text", text, 4)]:
        with (
            start("sim --ttft 0ms --itl 0ms") as engine,
            start("serve -c config.toml", settings + backends({"a": engine.url}, PLAIN)) as gateway,
        ):
            url = f"{gateway.url}/v1/completions"
            replies = await asyncio.gather(*(session.post(url, data=body, headers=JSON) for _ in range(count)))
            statuses, peak = Counter(reply.status for reply in replies), gateway.memory_mib("VmHWM")
        require(statuses[200] and peak < 512, f"{count} × {name}: {dict(statuses)}, in {peak:.0f} MiB")


async def crowds(session: Session) -> None:
    """Many bodies of a middling size take about `buffered_bytes`, here 64 MiB."""
    text = {"prompt": "!hang " + "word " * 50_800}
    ids = {"prompt": [1000] * 42_000, "max_tokens": 10_000}
    for name, body in [("text", text), ("ids", ids)]:
        with start("sim --itl 1s") as engine:
            config = "[limits]\nbuffered_bytes = 67108864\n" + backends({"a": engine.url}, PLAIN)
            with start("serve -c config.toml", config) as gateway:
                url, before = f"{gateway.url}/v1/completions", gateway.memory_mib()
                sending = [asyncio.ensure_future(session.post(url, json=body)) for _ in range(264)]
                refused, held = await asyncio.wait(sending, timeout=5)
                share = (gateway.memory_mib("VmHWM") - before) / 64
                for request in held:
                    request.cancel()
                await asyncio.gather(*sending, return_exceptions=True)
        require(held and share < 2, f"264 × 254 KB of {name}: {len(refused)} refused, in {share:.1f}× the limit")


async def aborts(session: Session) -> None:
    """10,000 clients hang up at random moments: queued, in prefill, mid-stream or awaiting a whole reply."""
    with start("sim --ttft 60ms --itl 10ms") as engine:
        config = LOGGED + backends({"a": engine.url}, f"{PLAIN}\nmax_in_flight = 64")
        with start("serve -c config.toml", config) as gateway:

            async def abort() -> None:
                body = stream(10_000) | {"stream": random.random() < 0.7, "n": random.choice([1, 1, 3])}
                try:
                    async with asyncio.timeout(random.uniform(0, 0.2)):
                        async with session.post(f"{gateway.url}/v1/completions", json=body) as reply:
                            await reply.read()
                except TimeoutError:
                    pass

            memory = []
            for _ in range(5):
                await repeat(2000, 60, abort)
                await asyncio.sleep(0.3)
                memory.append(round(gateway.memory_mib(), 1))
            gauges = ["requests_in_flight", "requests_queued", "buffered_bytes"]
            left = [await metric(session, gateway, f"paceline_{name}") for name in gauges]
            left.append(await metric(session, engine, "vllm:num_requests_running"))
            outcomes = Counter(record["outcome"] for record in records(gateway))
    require(not any(left) and set(outcomes) == {"cancelled"}, f"nothing is left in flight; records: {dict(outcomes)}")
    require(memory[-1] < memory[1] * 1.1, f"memory after each 2,000 aborts: {memory} MiB")


async def reloads(session: Session) -> None:
    """5,000 open streams go through 20 reloads and a drain."""
    total, tokens = 5000, 30
    with (
        start("sim --ttft 0ms --itl 1s") as engine,
        start("serve -c config.toml", backends({"a": engine.url}, PLAIN)) as gateway,
    ):
        url = f"{gateway.url}/v1/completions"
        replies = await asyncio.gather(*(session.post(url, json=stream(tokens)) for _ in range(total)))
        for count in range(1, 21):
            (gateway.folder / "config.toml").write_text(backends({f"a{count % 3}": engine.url}, PLAIN))
            gateway.process.send_signal(signal.SIGHUP)
            while gateway.log().count("reloaded") < count:
                await asyncio.sleep(0.05)
        still_open, memory = await metric(session, gateway, "paceline_requests_in_flight"), gateway.memory_mib()
        gateway.process.terminate()
        bodies = await asyncio.gather(*(reply.read() for reply in replies))
        whole = sum(body.count(b'"finish_reason":null') == tokens and b"error" not in body[-300:] for body in bodies)
        require(still_open == total, f"{still_open:.0f} streams were open after 20 reloads, in {memory:.0f} MiB")
        require(whole == total and gateway.process.wait(30) == 0, f"{whole} streams had every token after the drain")


async def limits(session: Session) -> None:
    """Each limit, with the gateway's data segment capped at 768 MiB."""
    # By default the allocator reserves 1 GiB at once, which the cap would count.
    os.environ["MIMALLOC_ARENA_RESERVE"] = "32MiB"
    settings = "[limits]\nbuffered_bytes = 134217728\nevent_bytes = 1048576\nreply_bytes = 4194304\n"
    settings += "[timeouts]\nheaders = '1s'\nbody = '3s'\n"
    with (
        start("sim --ttft 0ms --itl 0ms") as engine,
        start("serve -c config.toml", settings + backends({"a": engine.url}, PLAIN)) as gateway,
    ):
        resource.prlimit(gateway.process.pid, resource.RLIMIT_DATA, (768 << 20, 768 << 20))

        async def send(body: bytes | AsyncIterator[bytes]) -> int:
            async with session.post(f"{gateway.url}/v1/completions", data=body, headers=JSON) as reply:
                await reply.read()
                return reply.status

        async def chunked(mib: int, then_wait: float = 0) -> AsyncIterator[bytes]:
            for _ in range(mib):
                yield b" " * (1 << 20)
            await asyncio.sleep(then_wait)

        cases: list[tuple[str, bytes | AsyncIterator[bytes], int]] = [
            ("a 33 MiB body", b" " * (33 << 20), 413),
            ("a chunked body of 1 GiB", chunked(1024), 413),
            ("30 MiB of nesting", b'{"prompt":"a","x":' + b"[" * (30 << 20), 400),
            ("seven million prompts", b'{"prompt":[' + b'"a",' * 7_000_000 + b'"a"]}', 400),
            ("five million members", b'{"prompt":"a",' + b'"a":1,' * 5_000_000 + b'"n":1}', 400),
            ("a billion choices", b'{"prompt":"a","n":1000000000}', 400),
            (
                "a 2 MiB event",
                json.dumps(stream(1) | {"prompt": "a " * 100_000, "echo": True, "logprobs": 1}).encode(),
                502,
            ),
            ("a 5 MiB reply", b'{"prompt":"a","max_tokens":1300000}', 502),
            ("a body that never ends", chunked(1, then_wait=10), 408),
        ]
        for name, body, expected in cases:
            began = time.monotonic()
            status = await send(body)
            require(status == expected, f"{name}: {status} in {(time.monotonic() - began) * 1e3:.0f} ms")
        flood = Counter(await asyncio.gather(*(send(chunked(30, then_wait=1)) for _ in range(40))))
        require(flood[429] >= 36, f"40 bodies of 30 MiB at once, with 128 MiB of buffers: {dict(flood)}")
        host, port = gateway.url.removeprefix("http://").split(":")
        reader, writer = await asyncio.open_connection(host, port)
        writer.write(b"POST /v1/comp")
        require(await asyncio.wait_for(reader.read(), 3) == b"", "headers that never end: closed")
        require(
            await send(b'{"prompt":"a"}') == 200, f"it still serves; its peak was {gateway.memory_mib('VmHWM'):.0f} MiB"
        )


async def scaling(session: Session) -> None:
    """The gateway's own time and memory for a token array, passed on and detokenized."""
    tokenizer = "[models.sim]\ntokenizer = 'HuggingFaceTB/SmolLM2-135M-Instruct'\n"
    for form in ["tokens", "text"]:
        costs = []
        for length in [100_000, 1_000_000]:
            with ExitStack() as stack:
                engine = stack.enter_context(start("sim --ttft 0ms --itl 20ms"))
                config = tokenizer + backends({"a": engine.url}, f"{PLAIN}\nprompts = '{form}'")
                gateway = stack.enter_context(start("serve -c config.toml", config))
                url = f"{gateway.url}/v1/completions"
                ids = random.Random(1).choices(range(1000, 40_000), k=length)
                body, times = json.dumps({"prompt": ids, "max_tokens": 1}).encode(), []
                await (await session.post(url, json={"prompt": ids[:2000], "max_tokens": 1})).read()
                gateway.forget_peak_memory()
                before = gateway.memory_mib()
                for _ in range(3):
                    spent = await metric(session, gateway, "paceline_gateway_overhead_seconds_sum")
                    (await session.post(url, data=body, headers=JSON)).raise_for_status()
                    times.append(await metric(session, gateway, "paceline_gateway_overhead_seconds_sum") - spent)
                costs.append((round(statistics.median(times) * 1e3, 1), round(gateway.memory_mib("VmHWM") - before, 1)))
        (small_ms, small_mib), (large_ms, large_mib) = costs
        claim = f"as {form}: 100k ids take {small_ms} ms and {small_mib} MiB, 1M take {large_ms} ms and {large_mib} MiB"
        require(large_ms < 20 * small_ms and large_mib < 20 * max(small_mib, 2), claim)


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in [kills, hangs, misbehaves, aborts, reloads, limits, peaks, crowds, scaling]
}


async def main(names: list[str]) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for name in names or SCENARIOS:
        print(f"{name}: {SCENARIOS[name].__doc__}", flush=True)
        async with Session(connector=aiohttp.TCPConnector(limit=0)) as session:
            await SCENARIOS[name](session)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
