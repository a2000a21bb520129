name: CI
on: [push, pull_request]
permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", targets: test-oldest }
          - { python: "3.11", targets: lint test examples manual docs }
          - { python: "3.11", targets: test-jobs conformance }
          - { python: "3.13", targets: test }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: quarto-dev/quarto-actions/setup@v2
        if: contains(matrix.targets, 'docs')
      - run: make ${{ matrix.targets }}
