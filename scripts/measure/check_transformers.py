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

import gguf
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from scripts.lib.processes import Server, require, start

SMOL = str(Path(os.environ.get("ENGINES_HOME", "~/.cache/paceline/engines")).expanduser() / "smol")
TEXT = (Path(__file__).parents[2] / "LICENSE-APACHE").read_text()
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 3, "vocab_size": 333, "head_dim": 32}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 512}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama2": ("llama", {"num_key_value_heads": 8, "rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
    "mistral": ("mistral", {"sliding_window": 24}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
}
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


def save_reference(model: PreTrainedModel, tokens: list[int], path: Path) -> Path:
    ids = torch.tensor(tokens)
    save_file({"tokens": ids, "logits": model(ids[None]).logits[0].contiguous()}, path)
    return path


def save_gguf(model: PreTrainedModel, architecture: str, path: Path) -> Path:
    """With llama.cpp's own tensor names, and its order of Llama's query and key rows."""
    config, writer = model.config, gguf.GGUFWriter(path, architecture)
    rope, pairs = config.rope_parameters, config.head_dim // 2
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(pairs) / pairs)
        writer.add_tensor("rope_freqs.weight", (unscaled / model.model.rotary_emb.inv_freq).numpy())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor.unflatten(0, (-1, 2, pairs)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), tensor.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def check_logits(smol: PreTrainedModel, tokens: list[int], folder: Path) -> None:
    pairs = [f"{SMOL}={save_reference(smol, tokens[:150], folder / 'smol.reference')}"]
    for name, (architecture, settings) in MODELS.items():
        torch.manual_seed(1)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **SIZES | settings)).eval()
        # Fresh biases are zeros and norms are ones, which would hide their being ignored.
        for tensor in model.parameters():
            tensor += torch.randn_like(tensor) * (0.1 if tensor.dim() == 2 else 0.3)
        model.save_pretrained(folder / name, max_shard_size="600KB")
        reference = save_reference(model, torch.randint(333, (150,)).tolist(), folder / f"{name}.reference")
        pairs.append(f"{folder / name}={reference}")
        if architecture != "mistral":
            pairs.append(f"{save_gguf(model, architecture, folder / f'{name}.gguf')}={reference}")
    test = "cargo test --locked --lib -- --ignored --nocapture f32_logits_match_transformers"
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
