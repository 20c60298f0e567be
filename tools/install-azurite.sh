#!/usr/bin/env bash
# Installs Azurite, Microsoft's emulator of Azure Storage, into .servers/. Without it those tests skip.
cd "$(dirname "$0")/.." || exit
prefix=$PWD/.servers/azurite
server=$prefix/node_modules/.bin/azurite-blob

if [ ! -x "$server" ] && ! command -v azurite-blob >/dev/null && command -v npm >/dev/null; then
  npm install --silent --no-audit --no-fund --prefix "$prefix" azurite@3.35 >/dev/null
fi

if [ -x "$server" ] || command -v azurite-blob >/dev/null; then
  echo "Azure tests use Azurite."
else
  echo "Azure tests are skipped: installing Azurite needs npm."
fi
