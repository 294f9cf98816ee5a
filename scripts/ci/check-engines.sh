#!/usr/bin/env bash
# Runs the conformance suite, the bench and OpenAI's own clients on real engines and the bundled one.
#   scripts/ci/check-engines.sh llama,llama-old,ollama     (what CI runs)
#   scripts/ci/check-engines.sh vllm,sglang                (6 GB to install)
set -euo pipefail
cd "$(dirname "$0")/../.."

if [ -z "${ENGINE_URLS:-}" ]; then
  cargo test --locked --no-run
  exec scripts/engines.sh "$1" -- "scripts/ci/check-engines.sh"
fi

# One at a time, since the engines share this machine's cores.
tests=(--ignored --test-threads 1 real::)
if [[ " $ENGINE_URLS" != *" llama="* ]]; then
  echo "llama is not among the engines, so the GGUF tokenizer is not checked"
  tests+=(--skip gguf)
fi
cargo test --locked --test e2e -- "${tests[@]}"

source scripts/lib/python-env.sh
python_env clients openai anthropic aiohttp
export NODE_PATH=$cache/node/node_modules
[ -d "$NODE_PATH/openai" ] || npm install --silent --prefix "$cache/node" openai
PACELINE=${CARGO_TARGET_DIR:-target}/debug/paceline python -W ignore::DeprecationWarning -m scripts.ci.check_clients
