#!/usr/bin/env bash
# Runs the tests of the kernels and the models for aarch64 under qemu-user, and type-checks the workspace for Apple Silicon.
set -euo pipefail
cd "$(dirname "$0")/../.."

source scripts/lib/cross-env.sh
source scripts/lib/qemu.sh

# This processor has the dot product instructions, so both kinds of NEON kernel run.
CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER='qemu-aarch64 -cpu neoverse-n1' \
  cargo-zigbuild test --locked --target aarch64-unknown-linux-gnu --package paceline-local-backend --lib -- compute:: model::

# mimalloc's C needs Apple's SDK. Nothing is linked, so its build script is left out.
cargo-zigbuild clippy --locked --target aarch64-apple-darwin --all-targets --features metal \
  --config 'target.aarch64-apple-darwin.mimalloc.rustc-link-lib=[]' -- -D warnings
