#!/usr/bin/env bash
# `paceline verify` on five real engines and the bundled one, with all 40 built-in prompts.
# Further arguments go to `paceline verify`.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [ -z "${ENGINE_URLS:-}" ]; then
  exec scripts/engines.sh llama,llama-old,ollama,vllm,sglang -- scripts/measure/verify-all.sh "$@"
fi

config=$(mktemp)
trap 'rm "$config"' EXIT
for engine in $ENGINE_URLS; do
  printf "[backends.%s]\nurl = '%s'\nmodel = 'smol'\n" "${engine%%=*}" "${engine#*=}"
done >"$config"
printf "[backends.bundled]\nengine = 'local'\nmodel = 'smol'\nweights = '%s'\n" "$ENGINE_MODEL" >>"$config"

"${PACELINE:-target/release/paceline}" verify -c "$config" --positions 640 --long-context 1800 "$@"
