# A tag such as v0.1.0 makes a draft release. Started by hand, this only builds the files.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: packaging/static.sh dist
      - name: Check that the tag is the program's version
        if: github.ref_type == 'tag'
        run: test "$("dist/veilfs-$(uname -m)-linux" --version)" = "veilfs ${GITHUB_REF_NAME#v}"
      - name: Install the package, and use it as Ubuntu comes
        run: |
          sudo apt-get update
          sudo apt-get install -y ./dist/*.deb
          veilfs doctor
          veilfs verify --project examples/tasks/app
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist/

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sha256sum veilfs* >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes veilfs* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
