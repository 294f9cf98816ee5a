#!/usr/bin/env bash
# Checks the manifests, the compose file and the workflows against their schemas. Nothing is run.
set -euo pipefail
cd "$(dirname "$0")/../.."

source scripts/lib/python-env.sh
python_env schemas kubernetes-validate check-jsonschema
tools=$cache/deploy-tools
[ -x "$tools/bin/actionlint" ] || micromamba create -q -y -p "$tools" -c conda-forge actionlint docker-compose

kubernetes-validate --strict deploy/kubernetes/*.yaml
check-jsonschema --builtin-schema vendor.compose-spec deploy/compose.yaml
LLAMA_IMAGE=any GGUF=./any.gguf "$tools/bin/docker-compose" -f deploy/compose.yaml config --quiet
PATH=$tools/bin:$PATH actionlint .github/workflows/*.yml
echo "the deployment files are valid"
