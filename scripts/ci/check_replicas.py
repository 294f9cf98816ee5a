"""Two gateway replicas find engines by DNS, agree on where each prefix goes, and follow changes.

Needs Debian's libnss-wrapper, which gives the gateways a hosts file of their own.
"""

import json
import os
import tempfile
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from scripts.lib.processes import Server, free_address, require, start

PREFIXES = 24


def call(url: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None, {"x-paceline-backend": "pool"})
    with urllib.request.urlopen(request) as reply:
        return dict(json.load(reply))


def placement(gateway: Server, engines: list[Server]) -> list[int]:
    """Which engine gets each prefix."""
    found = []
    for prefix in range(PREFIXES):
        prompt = f"{prefix} " * 100 + str(time.time_ns())
        call(f"{gateway.url}/v1/completions", {"prompt": prompt, "max_tokens": 1})
        found += [number for number, engine in enumerate(engines) if prompt in call(f"{engine.url}/sim/state")["body"]]
    return found


def publish(hosts: Path, numbers: list[int], gateways: list[Server]) -> None:
    newer = hosts.with_name("newer")
    newer.write_text("".join(f"127.0.0.{number + 1} engines.test\n" for number in numbers))
    # The wrapper reads the file again when its time changes, to the second.
    time.sleep(1.1)
    newer.touch()
    newer.replace(hosts)
    deadline = time.monotonic() + 20
    while any(call(f"{gateway.url}/stats")["backends"][0]["engines_up"] != len(numbers) for gateway in gateways):
        if time.monotonic() > deadline:
            require(False, f"the replicas find {len(numbers)} engines: {gateways[0].log()}")
        time.sleep(0.05)


def main() -> None:
    port = free_address().split(":")[1]
    with ExitStack() as stack:
        engines = [stack.enter_context(start(f"sim --ttft 0ms --listen 127.0.0.{n}:{port}")) for n in [1, 2, 3]]
        hosts = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "hosts"
        hosts.write_text("127.0.0.1 engines.test\n")
        os.environ.update(
            LD_PRELOAD="libnss_wrapper.so", NSS_WRAPPER_HOSTS=str(hosts), NSS_WRAPPER_DISABLE_DEEPBIND="1"
        )
        config = "[health]\ninterval = '100ms'\n[models.sim]\npolicy = 'prefix'\n"
        config += f"[backends.pool]\nurl = 'engines.test:{port}'\ndiscover = true\nmodel = 'sim'"
        gateways = [stack.enter_context(start("serve -c config.toml", config)) for _ in range(2)]

        publish(hosts, [1, 0], gateways)
        before, other = (placement(gateway, engines) for gateway in gateways)
        require(
            before == other and set(before) == {0, 1}, f"both replicas send {PREFIXES} prefixes to the same engines"
        )
        publish(hosts, [2, 0, 1], gateways)
        after, other = (placement(gateway, engines) for gateway in gateways)
        moved = {new for old, new in zip(before, after, strict=True) if old != new}
        require(after == other and moved == {2}, "a new engine takes some prefixes, and no others move")
        publish(hosts, [2], gateways)
        require(set(placement(gateways[0], engines)) == {2}, "engines that leave the name get nothing")


if __name__ == "__main__":
    main()
