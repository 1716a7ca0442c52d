name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  make:
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-lab, test-compat, test-release, lint-release cross-check]
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    # The lab needs Debian, and starts nodes and guests of its own. Overlay mounts cannot lie on the container's own.
    container:
      image: debian:bookworm
      options: --privileged --init --volume /tmp --volume /github/home/.cache
    defaults:
      run:
        shell: bash
    steps:
      - run: apt-get update && apt-get install --yes --no-install-recommends bzip2 ca-certificates curl git make python3
      - uses: actions/checkout@v4
        with:
          # test-compat builds the earlier releases.
          fetch-depth: 0
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: git config --global --add safe.directory "$PWD" && make ${{ matrix.target }}
