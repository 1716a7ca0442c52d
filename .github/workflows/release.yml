# A tag vVERSION publishes the images and the chart to the registry in the repository variable REGISTRY, such as
# registry.example.com/team, with the secrets REGISTRY_USER and REGISTRY_PASSWORD. All files go to a draft release.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  REGISTRY: ${{ vars.REGISTRY }}

defaults:
  run:
    shell: bash

jobs:
  settings:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: |
          [[ $REGISTRY ]] || { echo "::error::Set the repository variable REGISTRY"; exit 1; }
          [[ $GITHUB_REF_NAME == "v$(scripts/version)" ]] || { echo "::error::The tag is not the version in Cargo.toml"; exit 1; }
          if grep "^$(scripts/version) " tests/compat/releases; then echo "::error::That version has been released"; exit 1; fi

  test:
    needs: settings
    uses: ./.github/workflows/test.yml

  linux:
    needs: settings
    strategy:
      matrix:
        # The archive's programs need the glibc that they were built with, so this is the oldest that is offered.
        runner: [ubuntu-22.04, ubuntu-22.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: make release
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist/release

  plugin:
    needs: settings
    strategy:
      matrix:
        include:
          - {runner: macos-14, os: darwin, arch: aarch64, target: aarch64-apple-darwin, suffix: ""}
          - {runner: macos-14, os: darwin, arch: x86_64, target: x86_64-apple-darwin, suffix: ""}
          - {runner: windows-2022, os: windows, arch: x86_64, target: x86_64-pc-windows-msvc, suffix: .exe}
    runs-on: ${{ matrix.runner }}
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - run: |
          rustup toolchain install stable --profile minimal --target ${{ matrix.target }}
          cargo +stable build --release --locked --target ${{ matrix.target }} --package laneway-cli --bin kubectl-laneway
          scripts/pack-plugin target/${{ matrix.target }}/release/kubectl-laneway${{ matrix.suffix }} \
            ${{ matrix.os }} ${{ matrix.arch }} dist/release
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist/release

  publish:
    needs: [test, linux, plugin]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      # Each in a directory of its own, since both Linux builds have the chart and the list of crates.
      - uses: actions/download-artifact@v4
        with:
          path: artifacts
      - name: Gather the files
        run: |
          mkdir release
          find artifacts -type f -exec cp {} release \;
          export HOMEPAGE=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY
          DOWNLOAD_URL=$HOMEPAGE/releases/download/$GITHUB_REF_NAME scripts/index-release release
      - name: Push the images and the chart
        env:
          USER: ${{ secrets.REGISTRY_USER }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          version=$(scripts/version)
          image=$REGISTRY/laneway:$version
          docker login --username "$USER" --password-stdin "${REGISTRY%%/*}" <<<"$PASSWORD"
          helm registry login --username "$USER" --password-stdin "${REGISTRY%%/*}" <<<"$PASSWORD"
          for arch in x86_64 aarch64; do
            docker load --input "release/laneway-$version-image-$arch.tar.gz"
            docker tag "$image" "$image-$arch"
            docker push "$image-$arch"
          done
          docker buildx imagetools create --tag "$image" "$image-x86_64" "$image-aarch64"
          helm push "release/laneway-$version.tgz" "oci://$REGISTRY/charts"
      - env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes release/*
