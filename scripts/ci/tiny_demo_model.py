"""Puts a tiny model with seeded weights where the demo finds its own, in the cache that HF_HUB_CACHE names.

Under emulation, the real one would take an hour. The tokenizer is still the real one.
"""

import json
import os
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

VOCABULARY = 49152
WIDTH = 64
LAYERS = 2
MATRICES = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ["gate", "up", "down"]]
NORMS = ["input_layernorm", "post_attention_layernorm"]
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 1,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}


def main() -> None:
    random = np.random.default_rng(0)
    tensors = {"embed_tokens": random.normal(0, 0.3, (VOCABULARY, WIDTH)), "norm": np.ones(WIDTH)}
    for layer in range(LAYERS):
        tensors |= {f"layers.{layer}.{name}": random.normal(0, 0.2, (WIDTH, WIDTH)) for name in MATRICES}
        tensors |= {f"layers.{layer}.{name}": np.ones(WIDTH) for name in NORMS}

    folder = Path(os.environ["HF_HUB_CACHE"]) / "paceline/HuggingFaceTB/SmolLM2-135M-Instruct"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    weights = {f"model.{name}.weight": tensor.astype(np.float32) for name, tensor in tensors.items()}
    save_file(weights, folder / "model.safetensors")


if __name__ == "__main__":
    main()
