"""Every check and timing of the bundled engine on a GPU, in under ten minutes and with no download.

PACELINE=target/cuda/paceline python -m scripts.measure.gpu [--llama-cpp FOLDER] [STEP...]

It needs torch, transformers and gguf, 60 GiB on the GPU and 25 GB of disk. FOLDER holds llama-server and llama-quantize,
built for this GPU. With `--device cpu`, a small model tries out the script itself.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from scripts.lib.processes import BINARY, free_address, llama_server, start, summary_of
from scripts.lib.vocabulary import FIRST_WORD, Vocabulary
from scripts.measure.bundled_engine import cell
from scripts.measure.reference_models import FOLDER as REFERENCES
from scripts.measure.reference_models import save_gguf

SIZES = ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"]
LLAMA3_8B = dict(zip(SIZES, [32, 4096, 14336, 32, 8], strict=True)) | {"vocab_size": 128256}
SMALL = dict(zip(SIZES, [2, 256, 512, 2, 1], strict=True)) | {"vocab_size": 4000}
CONTEXT = 8192
# Of the mean error in a logprob. The small models' weights are large, so that they magnify rounding.
ALLOWED = {"f32": 1e-4, "f16": 3e-3, "bf16": 5e-2}
F16_MAX = 65504
# The bench's flags, the figure to show, and llama.cpp's slots.
MEASURES = {
    "one stream": ("--prompt-tokens 16 --output-tokens 128 --requests 1", "output_tokens_per_s", 1),
    "prefill of 8,000": ("--prompt-tokens 8000 --output-tokens 1 --requests 1", "prompt_tokens_per_s", 1),
    "32 streams": ("--prompt-tokens 256 --output-tokens 64 --requests 32 --concurrency 32", "output_tokens_per_s", 32),
}


def expected_logprobs(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return logits[:-1].float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0].cpu()


def forward(model: PreTrainedModel, tokens: torch.Tensor) -> torch.Tensor:
    tokens = tokens.to(model.device)
    return expected_logprobs(model(tokens[None], use_cache=False).logits[0], tokens)


def mean_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found - expected).abs().mean())


class Checks:
    def __init__(self, device: str, llama_cpp: Path | None, folder: Path) -> None:
        self.device = device
        self.llama_cpp = llama_cpp
        self.folder = folder
        self.failures = 0

    def report(self, holds: bool, claim: str) -> None:
        print(("ok   " if holds else "FAIL ") + claim, flush=True)
        self.failures += not holds

    def served_logprobs(self, weights: Path, flags: str, tokens: torch.Tensor) -> torch.Tensor:
        body = {"prompt": tokens.tolist(), "max_tokens": 0, "echo": True, "logprobs": 0}
        with start(f"local --weights {weights} --device {self.device} {flags}") as engine:
            if "WARN" in engine.log():
                raise RuntimeError(engine.log())
            with urllib.request.urlopen(f"{engine.url}/v1/completions", json.dumps(body).encode()) as reply:
                return torch.tensor(json.load(reply)["choices"][0]["logprobs"]["token_logprobs"][1:])

    def kernels(self) -> None:
        """Against the CPU, and timed alone."""
        runs = ["bf16", "q4_k", "f16 --shape qwen3-0.6b", "q8_0 --shape qwen3-0.6b", "f32 --shape smollm2-135m"]
        if self.device == "cpu":
            runs = ["q8_0 --shape smollm2-135m --context 256"]
        for run in runs:
            command = f"check-device --device {self.device} --dtype {run}"
            self.report(subprocess.run([BINARY, *command.split()], check=False).returncode == 0, command)

    def architectures(self) -> None:
        """Each small reference model, against transformers."""

        def check(source: Path) -> None:
            folder = Path(shutil.copytree(source, self.folder / source.name))
            reference = load_file(folder / "logits.safetensors")
            Vocabulary(reference["logits"].shape[1]).save(folder)
            expected = expected_logprobs(reference["logits"], reference["tokens"])
            for dtype, allowed in ALLOWED.items():
                found = self.served_logprobs(folder, f"--dtype {dtype} --kv-cache-mib 1", reference["tokens"])
                error = mean_error(found, expected)
                # On a GPU, Gemma is computed in BF16 whatever its weights are.
                if (source.name, dtype) == ("gemma3", "f16"):
                    allowed = ALLOWED["bf16"]
                self.report(error < allowed, f"{source.name} in {dtype}: logprobs are off by {error:.1e}")

        with ThreadPoolExecutor(6) as pool:
            list(pool.map(check, sorted(REFERENCES.iterdir())))

    def overflow(self) -> None:
        """A Gemma 3 whose residual stream outgrows F16, as the real ones' do."""
        model = AutoModelForCausalLM.from_pretrained(REFERENCES / "gemma3", dtype=torch.float32)
        for layer in model.model.layers:
            layer.post_feedforward_layernorm.weight.fill_(32768)
        tokens = torch.randint(model.config.vocab_size, (80,))
        largest = max(state.abs().max() for state in model(tokens[None], output_hidden_states=True).hidden_states)
        expected = forward(model, tokens)

        folder = self.folder / "overflow"
        model.half().save_pretrained(folder)
        Vocabulary(model.config.vocab_size).save(folder)
        error = mean_error(self.served_logprobs(folder, "--dtype f16 --kv-cache-mib 1", tokens), expected)
        claim = f"Gemma 3 in f16, with a residual of {largest:.0f}: logprobs are off by {error:.1e}"
        self.report(largest > F16_MAX and error < ALLOWED["bf16"], claim)

    def seeded_model(self) -> PreTrainedModel:
        sizes = SMALL if self.device == "cpu" else LLAMA3_8B
        rope = {"rope_type": "default", "rope_theta": 5e5}
        config = AutoConfig.for_model("llama", **sizes, rope_parameters=rope, max_position_embeddings=2 * CONTEXT)
        torch.manual_seed(1)
        with torch.device(self.device):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        # llama.cpp fails a reply that holds a stray byte.
        model.lm_head.weight[:FIRST_WORD] = 0
        return model

    @cached_property
    def gguf(self) -> Path:
        model = self.seeded_model()
        path = save_gguf(model, "llama", self.folder / "F16.gguf", Vocabulary(model.config.vocab_size))
        del model
        torch.cuda.empty_cache()
        return path

    def long_context(self) -> None:
        """A whole model against transformers in F32. Its own 16-bit error is the yardstick."""
        model = self.seeded_model()
        tokens = torch.randint(model.config.vocab_size, (CONTEXT,))
        # `to` would round the RoPE's frequencies as well.
        theirs = {}
        for name, dtype in [("bf16", torch.bfloat16), ("f32", torch.float32), ("f16", torch.float16)]:
            for weights in model.parameters():
                weights.data = weights.data.to(dtype)
            theirs[name] = forward(model, tokens)
        del model, weights
        torch.cuda.empty_cache()

        for dtype in ["f16", "bf16"]:
            found = self.served_logprobs(self.gguf, f"--dtype {dtype} --kv-cache-mib 2048", tokens)
            ours = mean_error(found, theirs["f32"])
            yardstick = mean_error(theirs[dtype], theirs["f32"])
            claim = f"{CONTEXT} tokens in {dtype}: logprobs are off by {ours:.1e}, and transformers' by {yardstick:.1e}"
            self.report(ours < 2 * yardstick, claim)

    def energy(self) -> None:
        """The bench's reading of an engine that it starts."""
        address = free_address()
        command = f"{BINARY} local --weights {self.gguf} --device {self.device} --listen {address}"
        config = self.folder / "energy.toml"
        config.write_text(f"[backends.bundled]\ncommand = '{command}'\nurl = 'http://{address}'")
        flags = "--rounds 1 --warmup 1 --prompt-tokens 16 --output-tokens 256 --requests 4"
        [result] = summary_of(f"bench -c {config} {flags}", {})["results"]
        watts = (result["joules_per_output_token"] or 0) * result["output_tokens_per_s"]
        self.report(50 < watts < 1000, f"one stream: {result['output_tokens_per_s']:.0f} tokens/s at {watts:.0f} W")

    def speed(self) -> None:
        """Beside llama.cpp, on the same files."""
        if not self.llama_cpp:
            print("not run: the speed beside llama.cpp needs --llama-cpp")
            return
        quantized = self.folder / "Q4_K_M.gguf"
        subprocess.run(
            [self.llama_cpp / "llama-quantize", self.gguf, quantized, "Q4_K_M"], check=True, capture_output=True
        )
        for file in [self.gguf, quantized]:
            with start(f"local --weights {file} --device {self.device} --kv-cache-mib 8192") as bundled:
                for name, (flags, figure, slots) in MEASURES.items():
                    settings = f"-ngl 99 -fa on -ub 2048 -np {slots} -c {2 * CONTEXT} -t 8 --cache-ram 0"
                    with llama_server(str(self.llama_cpp / "llama-server"), str(file), settings) as llama:
                        urls = {"llama.cpp": llama.url, "bundled": bundled.url}
                        summary = summary_of(f"bench --model m --burst --warmup {2 * slots} {flags}", urls)
                    self.report_speed(f"{file.stem}, {name}", summary, figure)

    def report_speed(self, name: str, summary: dict[str, Any], figure: str) -> None:
        objections = [warning["message"] for warning in summary["warnings"] if warning["withholds_verdict"]]
        if objections:
            self.report(False, f"{name}: {objections}")
            return
        [answers] = summary["fidelity"]
        claim = f"{name}: {cell(summary, figure)}; the answers are {answers['grade']}, with a KL of {answers['kl']}"
        self.report(answers["grade"] != "far", claim)


STEPS: dict[str, Callable[[Checks], None]] = {
    step.__name__: step
    for step in [
        Checks.kernels,
        Checks.architectures,
        Checks.overflow,
        Checks.long_context,
        Checks.energy,
        Checks.speed,
    ]
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"any of {', '.join(STEPS)} [default: all]")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.manual_seed(1)

    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(arguments.device, arguments.llama_cpp, Path(folder))
        for name in arguments.steps or STEPS:
            started = time.monotonic()
            # Time on a GPU is dear, so one step's fault must not cost the others.
            try:
                STEPS[name](checks)
            except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
                checks.report(False, f"{name}: {error}")
            print(f"{name} took {time.monotonic() - started:.0f} s", flush=True)
    raise SystemExit(1 if checks.failures else 0)


if __name__ == "__main__":
    main()
