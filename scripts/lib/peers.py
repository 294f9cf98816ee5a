"""Starts the proxies that the gateway is measured beside, and reads what a process tree has used."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from scripts.lib.bare_client import CHAT, connect, request, round_trip
from scripts.lib.processes import BINARY, free_address

NAMES = ["paceline", "nginx", "vllm-router", "sglang-router"]
NGINX = """
daemon off; pid nginx.pid; error_log stderr; worker_processes 1;
events { worker_connections 4096; }
http {
  access_log off; client_max_body_size 32m; client_body_buffer_size 1m; keepalive_requests 10000000;
  default_type application/json;
  upstream engine { server UPSTREAM; keepalive 256; keepalive_requests 10000000; }
  server { listen LISTEN; ROUTES }
}
"""
MODELS = {"object": "list", "data": [{"id": "sim", "object": "model", "owned_by": "vllm", "max_model_len": 65536}]}
REPLY = {"id": "1", "object": "chat.completion", "created": 1, "model": "sim"} | {
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "word " * 8}, "finish_reason": "length"}],
    "usage": {"prompt_tokens": 200, "completion_tokens": 8, "total_tokens": 208},
}
ROUTES = {
    "nginx": 'location / { proxy_pass http://engine; proxy_http_version 1.1; proxy_set_header Connection "";'
    " proxy_buffering off; }",
    # An engine that costs next to nothing, so that the proxy is what limits the rate.
    "mock": f"location /v1/models {{ return 200 '{json.dumps(MODELS)}'; }}"
    f" location ~ completions|health {{ return 200 '{json.dumps(REPLY)}'; }} location / {{ return 404; }}",
}


@dataclass
class Proxy:
    url: str
    pid: int

    def tree(self) -> list[Path]:
        found = [Path(f"/proc/{self.pid}")]
        for process in found:
            with suppress(FileNotFoundError):
                found += [
                    Path(f"/proc/{pid}") for file in process.glob("task/*/children") for pid in file.read_text().split()
                ]
        return found

    def cpu_seconds(self) -> float:
        """From each process's CPU clock, which is exact and keeps the time of threads that have ended."""
        return sum(time.clock_gettime((~int(process.name) << 3) | 2) for process in self.tree())

    def memory_mib(self) -> float:
        return (
            sum(int((process / "statm").read_text().split()[1]) for process in self.tree())
            * os.sysconf("SC_PAGE_SIZE")
            / 2**20
        )


def command(name: str, folder: Path, listen: str, upstream: str) -> list[str]:
    if name == "paceline":
        return [BINARY, "serve", "--listen", listen, "--backend", f"a={upstream}"]
    if name in ROUTES:
        config = NGINX.replace("UPSTREAM", upstream.removeprefix("http://")).replace("LISTEN", listen)
        (folder / "nginx.conf").write_text(config.replace("ROUTES", ROUTES[name]))
        return ["nginx", "-p", str(folder), "-c", "nginx.conf"]
    ports = f"--port {listen.split(':')[1]} --prometheus-port {free_address().split(':')[1]}"
    options = f"--host 127.0.0.1 --prometheus-host 127.0.0.1 {ports} --policy round_robin --log-level error"
    launcher = [f"{os.environ['PEERS']}/{name}/bin/python", "-m", f"{name.replace('-', '_')}.launch_router"]
    return [*launcher, "--worker-urls", upstream, *options.split()]


@contextmanager
def proxy(name: str, upstream: str = "127.0.0.1:1") -> Iterator[Proxy]:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        listen = free_address()
        process = subprocess.Popen(
            command(name, Path(folder), listen, upstream), stdout=log, stderr=log, process_group=0
        )
        try:
            hello = request(CHAT, {"model": "sim", "max_tokens": 1, "messages": [{"role": "user", "content": "a"}]})
            for _ in range(600):
                with suppress(OSError, RuntimeError), connect(listen) as connection:
                    round_trip(connection, hello)
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise RuntimeError(f"{name} did not start: {log.read()[-2000:]!r}")
            yield Proxy(f"http://{listen}", process.pid)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
