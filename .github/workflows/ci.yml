name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  nox:
    name: ${{ matrix.session }} (${{ matrix.os }}, Python ${{ matrix.python }})
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        session: [lint, types, tests, integration, long, demo, wheels]
        os: [ubuntu-latest]
        python: ["3.11"]
        include:
          - { session: tests, os: ubuntu-latest, python: "3.13" }
          - { session: tests, os: ubuntu-24.04-arm, python: "3.12" }
          - { session: tests, os: macos-latest, python: "3.12" }
          - { session: tests, os: windows-latest, python: "3.12" }
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # The wheels session installs from this clone, and needs it whole.
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: ${{ matrix.python }}
      - name: Install actionlint
        if: matrix.session == 'lint'
        run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.7
          echo "$(go env GOPATH)/bin" >> "$GITHUB_PATH"
      - run: uvx nox -s ${{ matrix.session }}

  targets:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm # The emulated Pythons are Debian 12's.
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - run: uvx nox -s targets
