"""lm-eval scores a small task the same through the gateway as directly on vLLM, and on the bundled engine.

pip install 'lm-eval[api]' transformers && scripts/engines.sh vllm -- python -m scripts.measure.check_lm_eval
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from scripts.lib.processes import backends, real_engines, require, start

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Australia": "Canberra",
    "Bhutan": "Thimphu",
    "Suriname": "Paramaribo",
    "Eritrea": "Asmara",
}
TASK = """
task: capitals
dataset_path: json
dataset_kwargs: {data_files: {test: capitals.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}]
"""


def score(folder: Path, name: str, url: str) -> tuple[float, list[float]]:
    """The accuracy, and the log-likelihood of every choice."""
    model = f"model=smol,base_url={url}/v1/completions,tokenizer={os.environ['ENGINE_MODEL']},tokenized_requests=True"
    options = f"--model local-completions --tasks capitals --include_path . --batch_size 4 --output_path {name}"
    command = [sys.executable, "-m", "lm_eval", *options.split(), "--log_samples", "--model_args", model]
    subprocess.run(command, cwd=folder, check=True)
    samples = [json.loads(line) for line in next((folder / name).rglob("samples_*")).read_text().splitlines()]
    likelihoods = [float(choice[0]) for sample in samples for choice in sample["filtered_resps"]]
    return sum(sample["acc"] for sample in samples) / len(samples), likelihoods


def main() -> None:
    urls = real_engines()
    with (
        start(f"local --weights {os.environ['ENGINE_MODEL']} --model smol") as bundled,
        start("serve -c config.toml", backends({"vllm": urls["vllm"]})) as gateway,
        start("serve -c config.toml", backends({"bundled": bundled.url})) as other_gateway,
    ):
        cities = list(CAPITALS.values())
        rows = [{"country": country, "choices": cities, "answer": answer} for answer, country in enumerate(CAPITALS)]
        (gateway.folder / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (gateway.folder / "capitals.yaml").write_text(TASK)
        direct, direct_scores = score(gateway.folder, "direct", urls["vllm"])
        for name, url in [("vllm", gateway.url), ("bundled", other_gateway.url)]:
            accuracy, scores = score(gateway.folder, name, url)
            claim = f"accuracy: {direct} on vLLM directly, {accuracy} on {name} through the gateway"
            require(direct == accuracy > 2 / len(CAPITALS), claim)
            # vLLM sums in BF16, and batches differently from run to run.
            gap = max(abs(a - b) for a, b in zip(direct_scores, scores, strict=True))
            require(gap < 1, f"{len(scores)} log-likelihoods differ by at most {gap:.3f}")


if __name__ == "__main__":
    main()
