#!/usr/bin/env bash
# The bundled engine beside llama.cpp b9222, on one Q8_0 GGUF with two threads each.
#   scripts/compare-engine.sh [OUT_DIR]
set -euo pipefail
cd "$(dirname "$0")/.."

if [ -z "${ENGINE_URLS:-}" ]; then
  [ -n "${PACELINE:-}" ] || cargo build --release --locked
  GGUF_KIND=${GGUF_KIND:-q8_0} LLAMA_ARGS='-np 8' exec scripts/engines.sh llama -- scripts/compare-engine.sh "$@"
fi

paceline=${PACELINE:-target/release/paceline}
out=${1:-runs/engine-$(date +%s)}
mkdir -p "$out"
"$paceline" local --weights "$ENGINE_GGUF" --model smol --threads 2 --kv-cache-mib 64 --listen 127.0.0.1:0 2>"$out/bundled.log" &
engine=$!
trap 'kill $engine' EXIT
until url=$(grep -o 'http://.*' "$out/bundled.log"); do
  kill -0 $engine
  sleep 0.2
done

bench() {
  "$paceline" bench --backend "$ENGINE_URLS" --backend "bundled=$url" --warmup 1 --out "$out/$1" "${@:2}"
}
bench decode --prompt-tokens 16 --output-tokens 128 --requests 1
bench streams --prompt-tokens 16 --output-tokens 64 --requests 8 --concurrency 8
bench prefill --prompt-tokens 512 --output-tokens 1 --requests 1
grep -h 'loading\|VmHWM\|VmRSS' "$out/bundled.log" /proc/$engine/status
