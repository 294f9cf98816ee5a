"""Writes local-backend/references: a tiny seeded model of each architecture, and transformers' logits for it.

~/.cache/paceline/engines/vllm/bin/python -m scripts.measure.reference_models
"""

from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

FOLDER = Path(__file__).parents[2] / "local-backend/references"
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 37, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama2": ("llama", {"num_key_value_heads": 4, "rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
    "mistral": ("mistral", {"sliding_window": 24}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
}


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
        writer.add_tensor(
            names.get_name(name, (".weight", ".bias")), (tensor.half() if tensor.dim() > 1 else tensor).numpy()
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def main() -> None:
    torch.set_grad_enabled(False)
    for name, (architecture, settings) in MODELS.items():
        torch.manual_seed(1)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **SIZES | settings)).eval()
        # Fresh biases are zeros and norms are ones, which would hide their being ignored.
        for tensor in model.parameters():
            tensor.copy_((tensor + torch.randn_like(tensor) * (0.2 if tensor.dim() > 1 else 0.3)).half())
        (FOLDER / name).mkdir(parents=True, exist_ok=True)
        save_reference(model, torch.randint(37, (80,)).tolist(), FOLDER / name / "logits.safetensors")
        if architecture != "mistral":
            save_gguf(model, architecture, FOLDER / name / "model.gguf")
        model.half().save_pretrained(FOLDER / name, max_shard_size="24KB" if name == "llama3" else "1GB")
        (FOLDER / name / "generation_config.json").unlink()


if __name__ == "__main__":
    main()
