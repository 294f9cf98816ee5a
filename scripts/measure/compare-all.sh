#!/usr/bin/env bash
# llama.cpp, vLLM, sglang and the bundled engine on SmolLM2-135M-Instruct, all with 16-bit weights.
#   scripts/measure/compare-all.sh [OUT_DIR]
set -euo pipefail
cd "$(dirname "$0")/../.."

if [ -z "${ENGINE_URLS:-}" ]; then
  [ -n "${PACELINE:-}" ] || cargo build --release --locked
  exec scripts/engines.sh llama,vllm,sglang -- scripts/measure/compare-all.sh "$@"
fi

out=${1:-runs/all-$(date +%s)}
mkdir -p "$out"
for engine in $ENGINE_URLS; do
  printf '[backends.%s]\nurl = "%s"\n' "${engine%%=*}" "${engine#*=}"
done >"$out/engines.toml"
printf '[backends.bundled]\nengine = "local"\nmodel = "smol"\nweights = "%s"\n' "$ENGINE_MODEL" >>"$out/engines.toml"

"${PACELINE:-target/release/paceline}" bench -c "$out/engines.toml" --tokenizer "$ENGINE_MODEL" --out "$out" \
  --prompt-tokens 64 --output-tokens 16 --concurrency 1,4 --requests 4 --rounds 4
