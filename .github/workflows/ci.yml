name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 4 * * 1"

permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, test-slow, test-oldest, demo]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the CPU build of torch, which the simulated GPUs need
        env:
          VENV: ${{ matrix.target == 'test-oldest' && '.venv-oldest' || '.venv' }}
        run: |
          python3 -m venv "$VENV"
          pipx run uv pip install --python "$VENV" --torch-backend cpu -c constraints/current.txt torch
      - run: make ${{ matrix.target }}
