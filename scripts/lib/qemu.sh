# shellcheck shell=bash
# Installs Debian's qemu-user and the libraries that an aarch64 binary loads.
source scripts/lib/debian.sh
debian_packages qemu-user libc6-arm64-cross libgcc-s1-arm64-cross
export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
