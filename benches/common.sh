# shellcheck shell=bash
# What the benchmarks share. It sets `repo`, and builds the program to measure unless VEILFS names one.
set -euo pipefail
export LC_ALL=C
repo=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
if [[ -z ${VEILFS:-} ]]; then
    cargo build --quiet --release --locked --manifest-path "$repo/Cargo.toml"
    VEILFS=${CARGO_TARGET_DIR:-$repo/target}/release/veilfs
fi
VEILFS=$(realpath "$VEILFS")
export VEILFS

# Runs a command with mounts and processes of its own, so that nothing outlasts it. Options for unshare may come first.
apart() {
    local as_root=()
    ((EUID == 0)) || as_root=(--map-root-user)
    unshare "${as_root[@]}" --mount --pid --kill-child --mount-proc "$@"
}
