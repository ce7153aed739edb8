# A tag such as v1.2.3 publishes the image for two architectures, and a GitHub release with the files of
# `make dist`. The tag must name the version in nvdp/__init__.py.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yaml

  publish:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: write
      packages: write
    steps:
    - uses: actions/checkout@v7
    - name: Check the tag, and name the image
      run: |
        version=$(make --silent version)
        if [ "$GITHUB_REF_NAME" != "v$version" ]; then
          echo "the tag is $GITHUB_REF_NAME, but nvdp/__init__.py says $version" >&2
          exit 1
        fi
        echo "REPOSITORY=ghcr.io/${GITHUB_REPOSITORY,,}" >>"$GITHUB_ENV"
    - uses: mamba-org/setup-micromamba@v3
    - run: make dist
    - uses: docker/setup-qemu-action@v4
    - uses: docker/setup-buildx-action@v4
    - uses: docker/login-action@v4
      with:
        registry: ghcr.io
        username: ${{ github.actor }}
        password: ${{ github.token }}
    - run: make image BUILDER="docker buildx" PLATFORMS=linux/amd64,linux/arm64 BUILD_FLAGS=--push
    - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
      env:
        GH_TOKEN: ${{ github.token }}
