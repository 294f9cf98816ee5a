#!/usr/bin/env bash
# Builds a wheel and an archive for x86-64 and aarch64 Linux into target/dist, with checksums.
# Runs on x86-64 Linux, and needs micromamba and Python. Arguments go to cargo.
set -euo pipefail
cd "$(dirname "$0")/.."

dist=${CARGO_TARGET_DIR:-$PWD/target}/dist
source scripts/lib/cross-env.sh
rm -rf "$dist"

for target in {x86_64,aarch64}-unknown-linux-gnu; do
  # manylinux2014 is glibc 2.17. maturin refuses a binary that needs a later one.
  maturin build --release --zig --compatibility manylinux2014 --target "$target" --out "$dist" "$@"

  runnable=$CARGO_TARGET_DIR/x86_64-unknown-linux-gnu/release/paceline
  name=$("$runnable" --version | tr ' ' -)-$target
  mkdir -p "$dist/$name/completions"
  cp "$CARGO_TARGET_DIR/$target/release/paceline" "$dist/$name"
  for shell in bash zsh fish; do
    "$runnable" completions $shell >"$dist/$name/completions/paceline.$shell"
  done
  cp -R README.md LICENSE-* configs dashboards deploy docs "$dist/$name"
  tar -C "$dist" -czf "$dist/$name.tar.gz" "$name"
  rm -r "${dist:?}/$name"
done

cd "$dist"
for file in *.whl *.tar.gz; do
  sha256sum "$file" >"$file.sha256"
  echo "$PWD/$file"
done
