# shellcheck shell=bash
# Puts on PATH a Rust with the standard library of each platform, and zig to compile C and link for them.
source scripts/lib/python-env.sh

# The newest Rust for which conda-forge has all of these.
cross_rust=1.94.0
cross_tools=$cache/cross
[ -x "$cross_tools/bin/cargo" ] || micromamba create -q -y -p "$cross_tools" -c conda-forge "rust=$cross_rust" \
  rust-std-{x86_64-unknown-linux-gnu,aarch64-unknown-linux-gnu,aarch64-apple-darwin}="$cross_rust"
python_env cross maturin==1.17.1 cargo-zigbuild==0.24.1 ziglang==0.15.2

export PATH=$cross_tools/bin:$PATH
# Two compilers would take turns at rebuilding one folder.
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target}/cross
