#!/usr/bin/env bash
# Measures the gateway beside nginx and two routers, and the bench beside three other clients.
#   scripts/measure/overhead.sh [PART...]     parts: proxies memory clients scale
# Linux only. Installs the peers (as root, from Debian and PyPI; vLLM alone is 6 GB).
set -euo pipefail
cd "$(dirname "$0")/../.."
source scripts/lib/python-env.sh

command -v nginx >/dev/null && command -v wrk >/dev/null ||
  apt-get install -y -qq --no-install-recommends nginx-light wrk
for peer in vllm-router==0.1.17 sglang-router==0.3.2 aiperf==0.13.0; do
  (python_env "${peer%==*}" "$peer")
done
scripts/engines.sh --install-python
[ -n "${PACELINE:-}" ] || cargo build --release --locked

PEERS=$cache/python ENGINES_HOME=${ENGINES_HOME:-$cache/engines} python3 -m scripts.measure.overhead "$@"
