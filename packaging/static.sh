#!/usr/bin/env bash
# Builds a statically linked veilfs for this machine's architecture, and packs it for a release.
#
#   packaging/static.sh [OUTPUT_DIR]     the default is target/dist
#
# The directory gets the program as veilfs-ARCHITECTURE-linux, and a Debian package that holds it.
set -euo pipefail
repo=$(realpath "$(dirname "$0")/..")
out=$(realpath -m "${1:-$repo/target/dist}")
triple=$(uname -m)-unknown-linux-gnu

# With --target, the flag does not apply to macros, which cannot be linked statically.
RUSTFLAGS='-C target-feature=+crt-static' cargo build --release --locked --target "$triple" --manifest-path "$repo/Cargo.toml"
program=$out/veilfs-$(uname -m)-linux
install -D --strip "${CARGO_TARGET_DIR:-$repo/target}/$triple/release/veilfs" "$program"
if [[ $(readelf --program-headers --dynamic "$program") =~ INTERP|NEEDED ]]; then
  echo "$program is not statically linked" >&2
  exit 1
fi
echo "$program"
VEILFS=$program "$repo/packaging/deb.sh" "$out"
