name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  tests:
    name: ${{ matrix.os }}, ${{ matrix.versions }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, windows-latest, macos-latest]
        versions: [oldest, newest]
        include:
          # The lower bounds of pyproject.toml.
          - versions: oldest
            python: "3.11"
            torch: torch==2.13.*
            bounds: numpy==2.0.* llvmlite==0.45.*
          - versions: newest
            python: 3.x
            torch: torch
            bounds: numpy llvmlite
    env:
      OMP_WAIT_POLICY: passive
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install
        env:
          TORCH: ${{ matrix.torch }}
          BOUNDS: ${{ matrix.bounds }}
        # The tools of requirements-dev.txt, at whichever versions suit the bounds.
        run: |
          read -ra bounds <<< "$BOUNDS"
          sed -E 's/==.*//; /^triton$/s/$/; sys_platform == "linux"/' requirements-dev.txt > tools.txt
          python -m pip install "$TORCH" --index-url https://download.pytorch.org/whl/cpu
          python -m pip install --editable . --requirement tools.txt "${bounds[@]}"
          python -m pip uninstall --yes openvino-telemetry
      - run: faltung info
      - if: runner.os == 'Linux'
        run: python -m pytest --numprocesses auto
      # Triton is for Linux alone, and the project's own checks assume a POSIX shell and GNU's tools.
      - if: runner.os != 'Linux'
        run: python -m pytest --numprocesses auto --ignore tests/gpu --ignore tests/project

  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint cross-check
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
