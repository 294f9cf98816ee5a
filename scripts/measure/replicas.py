"""Sets the replicas that `--search-replicas` finds on one simulator against real fleets behind the gateway.

python -m scripts.measure.replicas TRACE
"""

import sys
from contextlib import ExitStack
from pathlib import Path

from scripts.lib.processes import backends, require, start, summary_of

ENGINE = "sim --dialect vllm --slots 4 --step 4ms --per-stream 0.5ms"
WORK = "--replay 10 --duration 36s --rounds 1 --warmup 0 --positions 0 --slo-ttft 500ms --slo-attainment 90%"
SLO = 0.9


def attainment(trace: Path, replicas: int, policy: str) -> float:
    with ExitStack() as stack:
        urls = {f"sim{number}": stack.enter_context(start(ENGINE)).url for number in range(replicas)}
        config = f"models.sim.policy = '{policy}'\n{backends(urls)}"
        gateway = stack.enter_context(start("serve -c config.toml", config))
        [result] = summary_of(f"bench --file {trace} {WORK}", {"fleet": gateway.url})["results"]
    print(f"{replicas} replicas, {policy}: {result['slo_attainment']:.1%} within the SLO", flush=True)
    return float(result["slo_attainment"])


def main(trace: Path) -> None:
    with start(ENGINE) as engine:
        summary = summary_of(f"bench --file {trace} {WORK} --search-replicas 4:24", {"one": engine.url})
    found = summary["capacity"][0]["replicas"]
    print(f"the search found {found}", flush=True)
    require(attainment(trace, found + 1, "round-robin") >= SLO, "one more is enough")
    require(attainment(trace, found - 2, "round-robin") < SLO, "two fewer are not")
    for policy in ["round-robin", "least-loaded"]:
        for replicas in [found, found - 1]:
            attainment(trace, replicas, policy)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
