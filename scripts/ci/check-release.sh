#!/usr/bin/env bash
# Tries what scripts/release.sh built as a user would: the wheel by pip and by uvx, and the aarch64 archive under qemu-user.
set -euo pipefail
cd "$(dirname "$0")/../.."

dist=$(realpath "${CARGO_TARGET_DIR:-target}/dist")
source scripts/lib/python-env.sh
source scripts/lib/qemu.sh
python_env release uv numpy safetensors
elsewhere=$(mktemp -d)
trap 'rm -r "$elsewhere"' EXIT
HF_HUB_CACHE=$elsewhere/tiny python -m scripts.ci.tiny_demo_model
cd "$dist"
sha256sum --check ./*.sha256
cd "$elsewhere"

python3 -m venv fresh
time fresh/bin/pip install --no-index "$dist"/*x86_64*.whl
fresh/bin/paceline demo
uvx --no-index --no-cache --from "$dist"/*x86_64*.whl paceline --version

tar -xzf "$dist"/*aarch64*.tar.gz
HF_HUB_CACHE=$elsewhere/tiny qemu-aarch64 paceline-*/paceline demo
