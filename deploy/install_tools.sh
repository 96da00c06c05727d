#!/usr/bin/env bash
# Puts helm and promtool in FOLDER/bin, unless they are on the PATH: install_tools.sh FOLDER
set -euo pipefail
rm -rf "$1"
mkdir -p "$1/bin"
cd "$1"

needs() {
  command -v "$1" >/dev/null || { echo "Put $2 on the PATH, or install $1, which can fetch it." >&2; exit 1; }
}

if ! command -v helm >/dev/null; then
  needs micromamba helm
  micromamba create --quiet --yes --prefix "$PWD/helm" --override-channels --channel conda-forge kubernetes-helm
  ln -s ../helm/bin/helm bin/helm
fi

# conda-forge's prometheus lacks promtool, so it is unpacked from Debian's, which needs no root.
if ! command -v promtool >/dev/null; then
  needs apt-get promtool
  download() {
    # Newer releases give promtool a package of its own.
    apt-get -qq "$@" download promtool 2>/dev/null || apt-get -qq "$@" -o APT::Sandbox::User=root download prometheus
  }
  if ! download; then
    # The system's package lists are missing or stale.
    mkdir -p apt/partial
    own=(-o "Dir::State::Lists=$PWD/apt" -o "Dir::Cache=$PWD/apt")
    apt-get -qq "${own[@]}" update
    download "${own[@]}"
  fi
  dpkg-deb --fsys-tarfile ./*.deb | tar --extract --strip-components 2 ./usr/bin/promtool
  rm -rf ./*.deb apt
fi
