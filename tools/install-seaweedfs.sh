#!/usr/bin/env bash
# Installs SeaweedFS, the S3 server of the tests, into .servers/. Without it they use moto.
cd "$(dirname "$0")/.." || exit
prefix=$PWD/.servers/seaweedfs

if [ ! -x "$prefix/bin/weed" ] && ! command -v weed >/dev/null; then
  for installer in micromamba mamba conda; do
    if command -v "$installer" >/dev/null; then
      "$installer" create -q -y -p "$prefix" --override-channels -c conda-forge seaweedfs >/dev/null
      break
    fi
  done
fi

if [ -x "$prefix/bin/weed" ] || command -v weed >/dev/null; then
  echo "S3 tests use SeaweedFS."
else
  echo "S3 tests use moto, a stand-in: installing SeaweedFS needs micromamba, mamba or conda."
fi
