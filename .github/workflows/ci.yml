name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11", command: bash .ci/run }
          # The oldest JAX that we support, and the newest.
          - { os: ubuntu-latest, python: "3.11", command: make test-all notebooks JAX=0.10.0 }
          - { os: ubuntu-latest, python: "3.11", command: make oldest }
          - { os: ubuntu-latest, python: "3.13", command: make test-all }
          - { os: ubuntu-latest, python: "3.12", command: make package-check sanitize }
          - { os: ubuntu-latest, python: "3.11", command: make libraries-check }
          - { os: ubuntu-latest, python: "3.12", command: make other-systems, apt: qemu-user libc6-arm64-cross wine wine64 }
          - { os: ubuntu-24.04-arm, python: "3.13", command: make demo test }
          - { os: macos-latest, python: "3.13", command: make demo test }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.apt
        run: sudo apt-get update && sudo apt-get install -y --no-install-recommends ${{ matrix.apt }}
      - run: ${{ matrix.command }}

  # Windows has no make, and the tests of signals, permissions and shell scripts are for POSIX.
  windows:
    runs-on: windows-latest
    env:
      ZIG_GLOBAL_CACHE_DIR: ${{ github.workspace }}/build/zig
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install 'pip>=25.1'
      - run: python -m pip install --editable . --group test
      - run: python tests/installed_check.py native
      - run: python -m pytest -q -n auto --quick tests/engine/targets/c tests/engine/lower tests/sequence tests/cells

  # pyproject.toml has each wheel installed outside the checkout, and run with tests/installed_check.py.
  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl
