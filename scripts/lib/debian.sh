# shellcheck shell=bash

# debian_packages PACKAGE...: installs them, unless all are there.
debian_packages() {
  if ! dpkg -s "$@" >/dev/null 2>&1; then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends "$@"
  fi
}
