name: tests

on:
  push:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.9
            3.12
      - run: pip install nox uv -e .
      - if: github.event_name == 'push'
        run: nox
      - run: nox -s newest
