#!/usr/bin/env bash
# Installs the Debian packages behind the programs or files that are missing: need.sh WHAT=PACKAGE...
set -euo pipefail

missing=()
for pair in "$@"; do
    what=${pair%%=*}
    if [[ $what == /* ]]; then
        [[ -e $what ]] || missing+=("${pair#*=}")
    else
        PATH=$PATH:/usr/sbin:/sbin command -v "$what" >/dev/null || missing+=("${pair#*=}")
    fi
done

if ((${#missing[@]})); then
    as_root=()
    ((EUID == 0)) || as_root=(sudo)
    echo "installing ${missing[*]}" >&2
    if ! { "${as_root[@]}" apt-get update -qq && "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}"; } >&2; then
        echo "could not install them; install these, or your system's equivalents, and try again: ${missing[*]}" >&2
        exit 1
    fi
fi

if ! command -v cargo >/dev/null; then
    echo "cargo is missing; install Rust 1.89 or later (https://rustup.rs) and try again" >&2
    exit 1
fi
