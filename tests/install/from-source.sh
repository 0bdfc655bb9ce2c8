#!/usr/bin/env bash
# Installs the committed tree outside the checkout, from `cargo package` and from `cargo install --git`, and runs the
# demo with each. The two builds share a target directory: CARGO_TARGET_DIR, or else a scratch one.
# Arguments, such as --debug, go to `cargo install`.
set -euo pipefail
repo=$(realpath "$(dirname "$0")/../..")
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$work/target}
cd "$work"

git clone --quiet "$repo" clone
cargo package --locked --no-verify --manifest-path clone/Cargo.toml --target-dir packaged
mkdir crate
tar -xf packaged/package/veilfs-*.crate -C crate --strip-components 1
cargo install "$@" --locked --root from-package --path crate
cargo install "$@" --locked --root from-git --git "file://$work/clone"

for root in from-package from-git; do
  mkdir "$root/home"
  env -u XDG_STATE_HOME -u XDG_CONFIG_HOME HOME="$work/$root/home" VEILFS="$work/$root/bin/veilfs" \
    timeout 120 unshare --map-root-user --mount --pid --kill-child --mount-proc crate/examples/demo.sh
  echo "ok    the demo runs $root"
done
