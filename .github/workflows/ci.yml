# This workflow passes actionlint, but has never run on GitHub.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    container:
      # The labs unpack Debian 12's packages, and need root with namespaces, mounts and /dev/net/tun.
      image: python:3.11-bookworm
      options: --privileged --init --volume /tmp # overlays cannot lie on the container's own
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0 # the upgrade tests run the released commit
      - name: Put the other Pythons on PATH
        run: |
          git config --global --add safe.directory "$PWD"
          pip install --quiet uv
          UV_PYTHON_INSTALL_DIR=/opt/pythons UV_PYTHON_BIN_DIR=/usr/local/bin uv python install 3.8 3.10 3.13
      - uses: mamba-org/setup-micromamba@v2 # for a recent OpenSSH
      - run: .ci/run
