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
          - { os: ubuntu-24.04-arm, python: "3.13", command: make test }
          - { os: macos-latest, python: "3.13", command: make test }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ${{ matrix.command }}

  wheels:
    strategy:
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl
