name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # One wheel serves every Python from 3.11 on. Each is built where it can also be run.
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --locked --out dist
          # The oldest glibc that pyarrow's wheels still support. It is ignored on macOS.
          manylinux: "2_28"
      - run: tools/check_install.sh dist/boxps-*.whl report serve tensorboard
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: dist

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
      - run: tools/check_install.sh dist/boxps-*.tar.gz report
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist
