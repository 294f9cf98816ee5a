"""Runs the manual's commands, with simulators in place of the engines on ports 8001 and 8002.

A block is left out, and named, if it has no `paceline` command or follows a line `<!-- needs: WHAT -->`.
"""

import os
import re
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from scripts.lib.processes import BINARY, free_address, require, start

SHELL_BLOCK = re.compile(r"(?:<!-- needs: (?P<needs>[^>]+) -->\n)?```sh\n(?P<script>.*?)```", re.DOTALL)
SERVE = re.compile(r"^paceline (serve [^#\n]*).*\n", re.MULTILINE)
# By itself, curl succeeds on any reply. A gate's status 1 is a verdict, which a busy machine can cause.
PRELUDE = """
curl() { command curl --silent --show-error --fail-with-body "$@"; }
paceline() { command paceline "$@" || { [ $? = 1 ] && [[ " $* " == *" --gate "* ]]; }; }
"""
ENGINES = {
    "127.0.0.1:8001": "sim --dialect llama.cpp --ttft 10ms --itl 1ms",
    "127.0.0.1:8002": "sim --dialect vllm --ttft 5ms --itl 1ms",
}
GATEWAY = "127.0.0.1:8080"


@dataclass
class Block:
    script: str
    needs: str | None

    def title(self) -> str:
        return self.script.splitlines()[0][:80]


def blocks_of(page: Path) -> list[Block]:
    blocks = [Block(found["script"], found["needs"]) for found in SHELL_BLOCK.finditer(page.read_text())]
    for block in blocks:
        if not re.search(r"^\s*paceline ", block.script, re.MULTILINE):
            block.needs = block.needs or "another program"
    return blocks


def run(script: str, folder: str, addresses: dict[str, str]) -> subprocess.CompletedProcess[str]:
    """The script's gateway is started first, and stopped when the rest of it has ended."""
    gateway = free_address()
    for written, actual in {**addresses, GATEWAY: gateway}.items():
        script = script.replace(written, actual)
    with ExitStack() as servers:
        for arguments in SERVE.findall(script):
            servers.enter_context(start(f"{arguments} --listen {gateway}"))
        return subprocess.run(
            ["bash", "-euo", "pipefail", "-c", PRELUDE + SERVE.sub("", script)],
            cwd=folder,
            env={**os.environ, "PATH": f"{Path(BINARY).parent}:{os.environ['PATH']}"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )


def check_page(page: Path, addresses: dict[str, str]) -> int:
    """A page's blocks run in order in one folder, as its reader would run them. Returns how many ran."""
    count = 0
    with tempfile.TemporaryDirectory() as folder:
        for block in blocks_of(page):
            if block.needs:
                print(f"not run, as it needs {block.needs}: {page}: {block.title()}")
                continue
            ran = run(block.script, folder, addresses)
            if ran.returncode:
                print(ran.stdout)
            require(ran.returncode == 0, f"{page}: {block.title()}")
            count += 1
    return count


def anchors_of(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> list[str]:
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{page}: {path}#{anchor}")
    return broken


def main() -> None:
    pages = [Path("README.md"), *sorted(Path("docs").glob("*.md"))]
    broken = [link for page in [*pages, Path("CONTRIBUTING.md")] for link in broken_links(page)]
    require(not broken, f"every link leads to a file and a heading {' '.join(broken)}")

    with ExitStack() as engines:
        addresses = {}
        for written, arguments in ENGINES.items():
            addresses[written] = engines.enter_context(start(arguments)).url.removeprefix("http://")
        count = sum(check_page(page, addresses) for page in pages)
    require(count > 0, f"{count} blocks ran")


if __name__ == "__main__":
    main()
