# shellcheck shell=bash
# Installs Debian's qemu-user and the libraries that an aarch64 binary loads.
qemu_packages=(qemu-user libc6-arm64-cross libgcc-s1-arm64-cross)
if ! dpkg -s "${qemu_packages[@]}" >/dev/null 2>&1; then
  apt-get update -qq
  apt-get install -y -qq --no-install-recommends "${qemu_packages[@]}"
fi
export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
