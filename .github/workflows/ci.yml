name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    # .ci/run installs Debian's Prometheus and Chromium, as root.
    container: rust:1.95-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the API is checked against the released commit
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - uses: mamba-org/setup-micromamba@v2
      - run: apt-get update -qq && apt-get install -y -qq python3-venv && rustup component add clippy rustfmt
      - run: .ci/run

  arm:
    runs-on: ubuntu-latest
    container: rust:1.95-bookworm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: apt-get update -qq && apt-get install -y -qq python3-venv
      - run: scripts/ci/check-arm.sh
