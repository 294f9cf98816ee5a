"""The bundled engine against Hugging Face transformers: logits, greedy text and perplexity.

scripts/engines.sh --install-python && ~/.cache/paceline/engines/vllm/bin/python -m scripts.measure.check_transformers
"""

import json
import math
import os
import subprocess
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from scripts.lib.processes import Server, require, start
from scripts.measure.reference_models import save_reference

SMOL = str(Path(os.environ.get("ENGINES_HOME", "~/.cache/paceline/engines")).expanduser() / "smol")
TEXT = (Path(__file__).parents[2] / "LICENSE-APACHE").read_text()
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Once upon a time, in a village by the sea,",
    "Water boils at",
    "The three laws of motion are",
    "Dear Sir or Madam,",
    "To bake bread, first",
    "SELECT name FROM",
    "In 1969, astronauts",
    "A naïve approach to sorting is",
]


def check_logits(smol: PreTrainedModel, tokens: list[int], folder: Path) -> None:
    pairs = [f"{SMOL}={save_reference(smol, tokens[:150], folder / 'smol.reference')}"]
    test = "cargo test --locked --lib -- --ignored --nocapture real_weights_match_transformers"
    output = subprocess.run(
        test.split(), env=os.environ | {"REFERENCES": " ".join(pairs)}, stdout=subprocess.PIPE, text=True, check=False
    )
    compared = [line.rsplit("/", 1)[-1] for line in output.stdout.splitlines() if "logits differ" in line]
    require(output.returncode == 0 and len(compared) == len(pairs), "\n     ".join(compared))


def complete(engine: Server, **body: object) -> list[dict[str, Any]]:
    with urllib.request.urlopen(
        f"{engine.url}/v1/completions", json.dumps(body | {"temperature": 0}).encode()
    ) as reply:
        return list(json.load(reply)["choices"])


def perplexity(engine: Server, passages: list[list[int]]) -> float:
    choices = complete(engine, prompt=passages, max_tokens=0, echo=True, logprobs=0)
    logprobs = [logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"][1:]]
    return math.exp(-sum(logprobs) / len(logprobs))


def main() -> None:
    torch.set_grad_enabled(False)
    smol = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    tokens = tokenizer.encode(" ".join(TEXT.split()))
    with tempfile.TemporaryDirectory() as folder:
        check_logits(smol, tokens, Path(folder))

    prompts = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    outputs = smol.generate(**prompts, max_new_tokens=64, min_new_tokens=64, do_sample=False)[:, -64:]
    passages = [tokens[first : first + 512] for first in range(0, 1536, 512)]
    theirs = math.exp(smol(torch.tensor(passages), labels=torch.tensor(passages)).loss)
    with start(f"local --weights {SMOL} --dtype f32") as engine:
        texts = [choice["text"] for choice in complete(engine, prompt=PROMPTS, max_tokens=64, min_tokens=64)]
        same = sum(
            a == b for a, b in zip(texts, tokenizer.batch_decode(outputs, skip_special_tokens=True), strict=True)
        )
        require(same == len(PROMPTS), f"greedy text is the same for 64 tokens on {same} of {len(PROMPTS)} prompts")
        exact = perplexity(engine, passages)
        require(abs(exact / theirs - 1) < 1e-3, f"perplexity in F32 is {exact:.4f}, and in transformers {theirs:.4f}")
    with start(f"local --weights {SMOL} --dtype q8_0") as engine:
        quantized = perplexity(engine, passages)
        require(
            abs(quantized / exact - 1) < 0.02, f"perplexity in Q8_0 is {quantized:.4f}: {quantized / exact - 1:+.2%}"
        )


if __name__ == "__main__":
    main()
