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
        target: [lint, "test MARKS='not slow'", test-slow, test-steps-on-cards, test-ladder, demo]
        python: ["3.11"]
        venv: [.venv]
        torch: [-c constraints/current.txt torch]
        include:
          - { target: test-oldest, python: "3.10", venv: .venv-oldest, torch: -c constraints/oldest.txt torch }
          - { target: test-newest, python: "3.13", venv: .venv-newest, torch: torch }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install the CPU build of torch, which the simulated GPUs need
        run: |
          python3 -m venv ${{ matrix.venv }}
          pipx run uv pip install --python ${{ matrix.venv }} --torch-backend cpu ${{ matrix.torch }}
      - run: make ${{ matrix.target }}
