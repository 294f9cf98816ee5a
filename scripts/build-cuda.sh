#!/usr/bin/env bash
# Builds target/cuda/paceline with CUDA, using conda-forge's toolkit. Needs micromamba, and no GPU.
#   scripts/build-cuda.sh                        for any GPU from the A100 on
#   CUDA_COMPUTE_CAP=89 scripts/build-cuda.sh    for one kind of GPU alone (89 is an L4 or RTX 4090)
# With --check, it compiles our own kernels, runs clippy on the feature, and builds no binary.
set -euo pipefail
cd "$(dirname "$0")/.."

toolkit=${XDG_CACHE_HOME:-$HOME/.cache}/paceline/cuda
[ -x "$toolkit/bin/nvcc" ] || micromamba create -q -y -p "$toolkit" -c conda-forge cuda-version=13.0 \
  cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-dev cuda-driver-dev cuda-nvrtc-dev libcublas-dev libcurand-dev

export PATH=$toolkit/bin:$toolkit/nvvm/bin:$PATH CUDA_ROOT=$toolkit/targets/x86_64-linux
export LIBRARY_PATH=$toolkit/lib:$CUDA_ROOT/lib:$CUDA_ROOT/lib/stubs
if [ -z "${CUDA_COMPUTE_CAP:-}" ]; then
  # Machine code for Ampere, Ada and Hopper, and PTX that the driver of a later GPU compiles.
  export CUDA_COMPUTE_CAP=80 NVCC_APPEND_FLAGS='-gencode=arch=compute_80,code=[sm_90,compute_80]'
fi

target=${CARGO_TARGET_DIR:-target}
if [ "${1:-}" = --check ]; then
  # Only candle reads NVCC. The folder is a separate one, so that no build links its empty kernels.
  NVCC=$PWD/scripts/ci/nvcc-stand-in.sh exec cargo clippy --locked --package paceline --features cuda \
    --target-dir "$target/cuda-check" -- -D warnings
fi

# The binary seeks CUDA's libraries in lib/ beside itself, in NVIDIA's usual folder, and in this toolkit.
cargo rustc --release --locked --package paceline --bin paceline --features cuda -- \
  -C "link-arg=-Wl,-rpath,\$ORIGIN/lib:/usr/local/cuda/lib64:$toolkit/lib"

# A later build without CUDA would replace it.
mkdir -p "$target/cuda"
strip -o "$target/cuda/paceline" "$target/release/paceline"
echo "Built $target/cuda/paceline. On a GPU, check it with scripts/measure/gpu.py"
