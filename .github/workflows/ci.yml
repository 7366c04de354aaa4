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
    name: ${{ matrix.session }} (Python ${{ matrix.python }})
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        session: [lint, types, tests, integration, long, demo, wheels]
        python: ["3.11"]
        include:
          - session: tests
            python: "3.13"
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
