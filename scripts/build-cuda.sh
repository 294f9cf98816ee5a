#!/usr/bin/env bash
# Builds the binary with CUDA, using conda-forge's toolkit. Needs micromamba, and no GPU.
#   CUDA_COMPUTE_CAP=90 scripts/build-cuda.sh     (90 is an H100 or H200; 80 an A100; 89 an L4 or RTX 4090)
# It leaves target/cuda/paceline, which needs the driver and CUDA 13's runtime, cuBLAS and cuRAND.
# With --check, it compiles our own kernel, runs clippy on the feature, and builds no binary.
set -euo pipefail
cd "$(dirname "$0")/.."

toolkit=${XDG_CACHE_HOME:-$HOME/.cache}/paceline/cuda
[ -x "$toolkit/bin/nvcc" ] || micromamba create -q -y -p "$toolkit" -c conda-forge cuda-version=13.0 \
  cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-dev cuda-driver-dev cuda-nvrtc-dev libcublas-dev libcurand-dev

export PATH=$toolkit/bin:$toolkit/nvvm/bin:$PATH CUDA_ROOT=$toolkit/targets/x86_64-linux
export CUDA_COMPUTE_CAP=${CUDA_COMPUTE_CAP:-90} LIBRARY_PATH=$toolkit/lib:$CUDA_ROOT/lib:$CUDA_ROOT/lib/stubs
target=${CARGO_TARGET_DIR:-target}
if [ "${1:-}" = --check ]; then
  # Only candle reads NVCC. The folder is a separate one, so that no build links its empty kernels.
  NVCC=$PWD/scripts/ci/nvcc-stand-in.sh exec cargo clippy --locked --package paceline --features cuda \
    --target-dir "$target/cuda-check" -- -D warnings
fi
cargo build --release --locked --package paceline --features cuda

# A later build without CUDA would replace it.
mkdir -p "$target/cuda"
strip -o "$target/cuda/paceline" "$target/release/paceline"
echo "Built $target/cuda/paceline. On a GPU, run: $target/cuda/paceline check-device"
