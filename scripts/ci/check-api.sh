#!/usr/bin/env bash
# Compiles the released binary's source against today's crates, and looks for every released public
# item in today's documentation. Needs the released commit in the clone.
set -euo pipefail
cd "$(dirname "$0")/../.."

released=290befa
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
work=$target/released-api
rm -rf "$work"
mkdir -p "$work/then" "$work/now"
git archive $released | tar -xm -C "$work/then"
git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read -T - | tar -xm -C "$work/now"
rm -r "$work/now/src"
cp -R "$work/then/src" "$work/then/configs" "$work/now"

# The copies share the dependencies that are built already, and nothing else.
for copy in then now; do
  sed -i "s/^version = .*/version = \"0.0.0-$copy\"/; s/\(path = \"[a-z-]*\"\), version = \"[^\"]*\"/\1/" "$work/$copy/Cargo.toml"
done
(cd "$work/now" && CARGO_TARGET_DIR=$target cargo check --quiet --offline)
echo "ok   the released binary's source compiles against today's crates"

for copy in then now; do
  rm -rf "$target/doc"
  (cd "$work/$copy" && CARGO_TARGET_DIR=$target RUSTDOCFLAGS=--cap-lints=allow cargo doc --quiet --offline --no-deps --lib)
  mv "$target/doc" "$work/$copy-doc"
done
python3 -m scripts.ci.check_api "$work/then-doc" "$work/now-doc"
