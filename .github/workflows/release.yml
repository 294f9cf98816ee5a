name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-latest
    # The checks install Debian's qemu-user, as root.
    container: rust:1.95-bookworm
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: apt-get update -qq && apt-get install -y -qq gh python3-venv
      - run: scripts/release.sh
      - run: scripts/ci/check-release.sh
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft target/dist/*
        env:
          GH_TOKEN: ${{ github.token }}
