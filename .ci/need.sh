#!/usr/bin/env bash
# Installs the Debian packages behind the programs or files that are missing: need.sh [--unpack DIR] WHAT=PACKAGE...
# Installing a server would also start it as a service. So with --unpack, a package is only unpacked in DIR, and its
# libraries are installed. WHAT is then a pattern for a path, and PACKAGE may be a pattern too.
set -euo pipefail

unpacked=
if [[ $1 == --unpack ]]; then
    mkdir -p "$2"
    unpacked=$(realpath "$2")
    shift 2
fi

missing=()
for pair in "$@"; do
    what=${pair%%=*}
    if [[ $what == /* ]]; then
        compgen -G "$what" >/dev/null || (cd "$unpacked/" && compgen -G ".$what" >/dev/null) || missing+=("${pair#*=}")
    else
        PATH=$PATH:/usr/sbin:/sbin command -v "$what" >/dev/null || missing+=("${pair#*=}")
    fi
done

as_root=()
((EUID == 0)) || as_root=(sudo)

install() {
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

unpack() (
    mapfile -t libraries < <(apt-cache depends "$@" | awk '$1 == "Depends:" && $2 ~ /^lib/ { print $2 }')
    install "${libraries[@]}" && cd "$unpacked" && apt-get download -qq "$@" || exit
    for archive in *.deb; do
        dpkg-deb --extract "$archive" . && rm "$archive" || exit
    done
)

if ((${#missing[@]})); then
    get=install
    [[ -z $unpacked ]] || get=unpack
    echo "${get}ing ${missing[*]}" >&2
    if ! { "${as_root[@]}" apt-get update -qq && "$get" "${missing[@]}"; } >&2; then
        echo "could not install them; install these, or your system's equivalents, and try again: ${missing[*]}" >&2
        exit 1
    fi
fi

if ! command -v cargo >/dev/null; then
    echo "cargo is missing; install Rust 1.89 or later (https://rustup.rs) and try again" >&2
    exit 1
fi
