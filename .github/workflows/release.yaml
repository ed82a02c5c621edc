# Publishes a tag such as v1.2.3. The work is in `make release`, which docs/development.md describes.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yaml

  release:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    permissions:
      contents: write
      packages: write
      id-token: write
      attestations: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      TAG: ${{ github.ref_name }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - name: Make room for the CUDA image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      # buildah, Helm, syft and the attestations all read Docker's credentials.
      - name: Log in to the registry
        env:
          USERNAME: ${{ vars.REGISTRY_USERNAME || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          : "${REGISTRY:?Set the repository variable REGISTRY to HOST/PATH.}"
          docker login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
      - id: release
        run: |
          PATH=$PATH:$CONDA/bin make release
          cat out/release/digests.txt >>"$GITHUB_OUTPUT"

      - uses: actions/attest-build-provenance@v2
        with:
          subject-name: ${{ env.REGISTRY }}/diffusion-operator
          subject-digest: ${{ steps.release.outputs.operator }}
          push-to-registry: true
      - uses: actions/attest-build-provenance@v2
        with:
          subject-name: ${{ env.REGISTRY }}/diffusion-worker
          subject-digest: ${{ steps.release.outputs.worker }}
          push-to-registry: true
      - uses: actions/attest-build-provenance@v2
        with:
          subject-name: ${{ env.REGISTRY }}/charts/diffusion-operator
          subject-digest: ${{ steps.release.outputs.chart }}
          push-to-registry: true
      - uses: actions/attest-build-provenance@v2
        with:
          subject-path: out/release/*

      - name: Publish the files
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$TAG" out/release/* --verify-tag --generate-notes
