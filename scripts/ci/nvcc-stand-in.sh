#!/usr/bin/env bash
# Leaves empty files where nvcc would leave candle's kernels. Those take many minutes to
# compile, and a type check never runs them.
set -euo pipefail

arguments=("$@")
for index in "${!arguments[@]}"; do
  case ${arguments[index]} in
  -o) exec touch "${arguments[index + 1]}" ;;
  --output-directory) exec touch "${arguments[index + 1]}/$(basename "${arguments[-1]}" .cu).ptx" ;;
  esac
done
exec nvcc "$@"
