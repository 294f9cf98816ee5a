"""Starts `paceline` processes on loopback for the other scripts."""

import json
import os
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BINARY = str(Path(os.environ.get("PACELINE", "target/release/paceline")).resolve())


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]
    folder: Path

    def log(self) -> str:
        return (self.folder / "stderr").read_text()

    def forget_peak_memory(self) -> None:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")

    def memory_mib(self, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) / 1024


@contextmanager
def start(arguments: str, config: str = "") -> Iterator[Server]:
    """Runs in a folder of its own, which holds `config` as config.toml."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.toml").write_text(config)
        listen = [] if "--listen" in arguments else ["--listen", "127.0.0.1:0"]
        with (folder / "stderr").open("wb") as stderr:
            process = subprocess.Popen([BINARY, *arguments.split(), *listen], cwd=folder, stderr=stderr)
        server = Server("", process, folder)
        try:
            while not (found := re.search(r"listening on (http\S+)\n", server.log())):
                if process.poll() is not None:
                    raise RuntimeError(f"paceline {arguments} ended: {server.log()}")
                time.sleep(0.01)
            server.url = found[1]
            yield server
        finally:
            process.kill()
            process.wait()


def real_engines() -> dict[str, str]:
    """The names and URLs from scripts/engines.sh."""
    return dict(pair.split("=", 1) for pair in os.environ["ENGINE_URLS"].split())


def backends(urls: dict[str, str], settings: str = "") -> str:
    return "".join(f"[backends.'{name}']\nurl = '{url}'\n{settings}\n" for name, url in urls.items())


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def require(holds: object, claim: str) -> None:
    print("ok  " if holds else "FAIL", claim, flush=True)
    if not holds:
        raise SystemExit(1)


@contextmanager
def llama_server(program: str, gguf: str, arguments: str) -> Iterator[Server]:
    """llama.cpp on one GGUF, with two threads and its metrics on."""
    with tempfile.TemporaryDirectory() as name:
        folder, (host, port) = Path(name), free_address().split(":")
        command = [program, "-m", gguf, "--host", host, "--port", port, "-t", "2", "--metrics", *arguments.split()]
        with (folder / "stderr").open("wb") as log:
            server = Server(f"http://{host}:{port}", subprocess.Popen(command, stdout=log, stderr=log), folder)
        try:
            while not answers(f"{server.url}/health"):
                if server.process.poll() is not None:
                    raise RuntimeError(f"llama-server ended: {server.log()[-2000:]}")
                time.sleep(0.1)
            yield server
        finally:
            server.process.kill()
            server.process.wait()


def answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False


def summary_of(command: str, urls: dict[str, str], profile: str = "", out: Path = Path("run")) -> dict[str, Any]:
    """Runs `paceline COMMAND` on these backends, with `profile` as profile.toml, and returns its summary.json."""
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "profile.toml").write_text(profile)
        targets = [f"--backend={backend}={url}" for backend, url in urls.items()]
        ran = subprocess.run(
            [BINARY, *command.split(), *targets, "--out", str(out)],
            cwd=name,
            capture_output=True,
            text=True,
            check=False,
        )
        if ran.returncode:
            raise RuntimeError(f"paceline {command} failed: {ran.stdout}{ran.stderr}")
        return dict(json.loads((Path(name) / out / "summary.json").read_text()))
