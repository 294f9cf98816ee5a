#!/usr/bin/env bash
# Builds target/dist/paceline-VERSION-TARGET.tar.gz for this machine's platform, with its checksum.
set -euo pipefail
cd "$(dirname "$0")/.."

cargo build --release --locked
target=${CARGO_TARGET_DIR:-target}
name=$("$target/release/paceline" --version | tr ' ' -)-$(rustc --print host-tuple)
folder=$target/dist/$name

rm -rf "$folder"
mkdir -p "$folder/completions"
strip -o "$folder/paceline" "$target/release/paceline"
for shell in bash zsh fish; do
  "$folder/paceline" completions $shell >"$folder/completions/paceline.$shell"
done
cp -R README.md LICENSE-* configs dashboards deploy docs "$folder"

cd "$target/dist"
tar -czf "$name.tar.gz" "$name"
shasum -a 256 "$name.tar.gz" >"$name.tar.gz.sha256"
echo "$PWD/$name.tar.gz"
