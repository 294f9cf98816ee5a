"""lm-eval scores a small task the same through the gateway as directly on vLLM.

pip install 'lm-eval[api]' transformers && scripts/engines.sh vllm -- python scripts/check_lm_eval.py
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from processes import backends, real_engines, require, start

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
    with start("serve -c config.toml", backends(real_engines())) as gateway:
        cities = list(CAPITALS.values())
        rows = [{"country": country, "choices": cities, "answer": answer} for answer, country in enumerate(CAPITALS)]
        (gateway.folder / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (gateway.folder / "capitals.yaml").write_text(TASK)
        direct, direct_scores = score(gateway.folder, "direct", real_engines()["vllm"])
        through, through_scores = score(gateway.folder, "through", gateway.url)
    require(direct == through > 2 / len(CAPITALS), f"accuracy: {direct} directly, {through} through the gateway")
    # vLLM batches differently from run to run, which moves BF16 sums a little.
    gap = max(abs(a - b) for a, b in zip(direct_scores, through_scores, strict=True))
    require(gap < 0.5, f"{len(direct_scores)} log-likelihoods differ by at most {gap:.3f}")


if __name__ == "__main__":
    main()
