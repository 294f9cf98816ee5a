"""Writes local-backend/references: a tiny seeded model of each architecture, and transformers' logits for it.

~/.cache/paceline/engines/vllm/bin/python -m scripts.measure.reference_models [NAME...]
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from scripts.lib.vocabulary import Vocabulary

FOLDER = Path(__file__).parents[2] / "local-backend/references"
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 37, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
QWEN_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
GRANITE4: dict[str, Any] = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "mamba_n_heads": 4}
GRANITE4 |= {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 64}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION |= {"image_size": 4, "patch_size": 2}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama2": ("llama", {"num_key_value_heads": 4, "rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
    "mistral": ("mistral", {"sliding_window": 24}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "yarn": (
        "qwen3",
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3-moe": ("qwen3_moe", {"num_experts": 4, "norm_topk_prob": True, **QWEN_EXPERTS}),
    "qwen3-moe-partly-dense": ("qwen3_moe", {"num_experts": 3, "mlp_only_layers": [0], **QWEN_EXPERTS}),
    "granite": ("granitemoe", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, **GRANITE}),
    "granite4": ("granitemoehybrid", GRANITE | GRANITE4),
    "gemma3-with-vision": ("gemma3", {"num_hidden_layers": 6, "sliding_window": 24, "query_pre_attn_scalar": 16}),
    "gemma3": ("gemma3_text", {"num_hidden_layers": 6, "sliding_window": 24, "query_pre_attn_scalar": 16}),
}
# A GGUF cannot say what is special about the others.
WITHOUT_GGUF = ["mistral", "qwen3-moe-partly-dense", "granite4", "gemma3-with-vision"]
GGUF_NAMES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}


def save_reference(model: PreTrainedModel, tokens: list[int], path: Path) -> Path:
    ids = torch.tensor(tokens)
    save_file({"tokens": ids, "logits": model(ids[None]).logits[0].contiguous()}, path)
    return path


def gguf_tensors(model: PreTrainedModel, architecture: str) -> Iterator[tuple[str, torch.Tensor]]:
    """With llama.cpp's own tensor names, and its order of Llama's query and key rows."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, model.config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        if architecture in ["llama", "granitemoe"] and name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if tensor.dim() == 3:
            stems = ["down"] if "down" in name or "output" in name else ["gate", "up"]
            for stem, part in zip(stems, tensor.chunk(len(stems), 1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{stem}_exps.weight", part.contiguous()
        elif "router" in name or name.endswith(".gate.weight"):
            yield f"blk.{name.split('.')[2]}.ffn_gate_inp.weight", tensor
        else:
            yield names.get_name(name, (".weight", ".bias")), tensor + (architecture == "gemma3" and "norm" in name)


def save_gguf(model: PreTrainedModel, architecture: str, path: Path, vocabulary: Vocabulary | None = None) -> Path:
    """Mixtral's is split in two."""
    config = model.config
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=14 if config.model_type == "mixtral" else 0)
    rope, pairs = config.rope_parameters.get("full_attention", config.rope_parameters), config.head_dim // 2
    for key, write in [
        ("num_experts", writer.add_expert_count),
        ("num_local_experts", writer.add_expert_count),
        ("num_experts_per_tok", writer.add_expert_used_count),
        ("moe_intermediate_size", writer.add_expert_feed_forward_length),
        ("sliding_window", writer.add_sliding_window),
        ("attention_multiplier", writer.add_attention_scale),
        ("embedding_multiplier", writer.add_embedding_scale),
        ("residual_multiplier", writer.add_residual_scale),
        ("logits_scaling", writer.add_logit_scale),
    ]:
        if value := config.to_dict().get(key):
            write(value)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ["linear", "yarn"]:
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(pairs) / pairs)
        writer.add_tensor("rope_freqs.weight", (unscaled / model.model.rotary_emb.inv_freq).numpy())
    if vocabulary:
        vocabulary.add_to(writer)
    for name, tensor in gguf_tensors(model, architecture):
        writer.add_tensor(name, (tensor.half() if tensor.dim() > 1 else tensor.float()).cpu().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def main() -> None:
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or MODELS:
        architecture, settings = MODELS[name]
        settings = SIZES | settings
        if architecture == "gemma3":
            settings = {"text_config": settings, "vision_config": VISION, "mm_tokens_per_image": 4}
        torch.manual_seed(1)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings)).eval()
        # Fresh biases are zeros and norms are ones, which would hide their being ignored.
        for tensor in model.parameters():
            tensor.copy_((tensor + torch.randn_like(tensor) * (0.2 if tensor.dim() > 1 else 0.3)).half())
        (FOLDER / name).mkdir(parents=True, exist_ok=True)
        save_reference(model, torch.randint(37, (80,)).tolist(), FOLDER / name / "logits.safetensors")
        if name not in WITHOUT_GGUF:
            save_gguf(model, GGUF_NAMES.get(architecture, architecture), FOLDER / name / "model.gguf")
        model.half().save_pretrained(FOLDER / name, max_shard_size="24KB" if name == "llama3" else "1GB")
        (FOLDER / name / "generation_config.json").unlink()


if __name__ == "__main__":
    main()
