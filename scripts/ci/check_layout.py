"""Crates depend on each other one way. Each has few loose files, and no modules that import each other."""

import re
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from scripts.lib.processes import require

# A crate may depend only on those before it.
CRATES = [
    "protocol",
    "catalog",
    "launch",
    "gateway",
    "run",
    "workload",
    "analysis",
    "load",
    "report",
    "bench",
    "local-backend",
    "sim",
]
MOST_LOOSE_FILES = 6
Module = tuple[str, ...]


def expand(tree: str) -> Iterator[str]:
    """`a::{b, c::{d, e}}` as `a::b`, `a::c::d` and `a::c::e`."""
    group = re.search(r"([\w:]*)\{([^{}]*)\}", tree)
    if not group:
        yield from filter(None, tree.split(","))
        return
    members = ",".join(group[1] + member for member in group[2].split(",") if member)
    yield from expand(tree[: group.start()] + members + tree[group.end() :])


def paths(pattern: str, source: str) -> Iterator[Module]:
    for tree in re.findall(pattern, source):
        yield from (tuple(path.split("::")) for path in expand(re.sub(r"\s+as\s+\w+|\s", "", tree)))


def read_modules(root: Path) -> dict[Module, str]:
    modules = {}
    for file in root.rglob("*.rs"):
        parts = file.relative_to(root).with_suffix("").parts
        if "tests" not in parts:
            source = re.sub(r"//.*", "", file.read_text().split("#[cfg(test)]\nmod tests {")[0])
            modules[parts[:-1] if parts[-1] in ("mod", "lib") else parts] = source
    return modules


def resolve(modules: dict[Module, str], at: Module, path: Module) -> Module:
    """The module that defines what `path` names, through any re-exports."""
    if not path:
        return at
    if path[0] in ("crate", "super"):
        return resolve(modules, () if path[0] == "crate" else at[:-1], path[1:])
    if (*at, path[0]) in modules:
        return resolve(modules, (*at, path[0]), path[1:])
    for imported in paths(r"\buse ([^;]+);", modules[at]):
        is_ours = imported[0] in ("crate", "super") or (*at, imported[0]) in modules
        if is_ours and imported[-1] == path[0]:
            return resolve(modules, at, imported)
    return at


def circle(root: Path) -> list[str]:
    modules, needs = read_modules(root), defaultdict(set)
    for module, source in modules.items():
        for path in paths(r"\b((?:crate|super)::(?:\w+::)*(?:\{[^;]*\}(?=;)|\w+))", source):
            target = resolve(modules, module, path)
            depth = next((depth for depth, (a, b) in enumerate(zip(module, target, strict=False)) if a != b), None)
            if depth is not None:
                needs["/".join(module[: depth + 1])].add("/".join(target[: depth + 1]))
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []


def main() -> None:
    for position, crate in enumerate(CRATES):
        root = Path(__file__).parents[2] / crate / "src"
        used = re.findall(r"^paceline-([\w-]+)", (root.parent / "Cargo.toml").read_text(), re.MULTILINE)
        require(set(used) <= set(CRATES[:position]), f"{crate} depends only on earlier crates: {' '.join(used)}")

        loose = len(list(root.glob("*.rs")))
        found = circle(root)
        require(loose <= MOST_LOOSE_FILES, f"{crate} has {loose} loose files")
        require(not found, f"{crate} has no circle of imports {' → '.join(found)}")


if __name__ == "__main__":
    main()
