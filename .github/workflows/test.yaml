name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  unit:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      matrix:
        python: ["3.11", "3.12"]  # the oldest that nvdp supports, and the image's
    steps:
    - uses: actions/checkout@v7
    - uses: actions/setup-python@v7
      with:
        python-version: ${{ matrix.python }}
    - run: make test

  packaging:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
    - uses: actions/checkout@v7
    - uses: mamba-org/setup-micromamba@v3
    - run: make lint-workflows
    - run: make dist

  cluster:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    # The cluster tests need root on Debian, and make namespaces and cgroups of their own.
    container:
      image: python:3.11-bookworm
      options: --privileged --cgroupns=host
    steps:
    - uses: actions/checkout@v7
      with:
        fetch-depth: 0  # the test of an upgrade takes the last release from the history
    # The checkout belongs to the runner's user, and the container runs as root.
    - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
    - uses: mamba-org/setup-micromamba@v3
    - run: make test-cluster
