#!/usr/bin/env bash
# Makes a sample project with fake secrets, mounts its view, and shows both sides and the audit log.
# Set VEILFS to use an installed program; otherwise it is built.
set -euo pipefail

if [[ -z ${VEILFS:-} ]]; then
    cd "$(dirname "$0")/.."
    .ci/need.sh cc=build-essential fusermount3=fuse3
    cargo build --release --locked
    VEILFS=${CARGO_TARGET_DIR:-target}/release/veilfs
fi
program=$(realpath "$(command -v "$VEILFS")")
veilfs() { "$program" "$@"; }

demo=$(mktemp -d)
trap 'cd /; veilfs unmount --lazy "$demo/safe" 2>/dev/null || true; rm -rf --one-file-system "$demo"' EXIT
export XDG_STATE_HOME=$demo/state XDG_CONFIG_HOME=$demo/config
mkdir -p "$demo/shop/.ssh" "$demo/safe"

random() { head -c 300 /dev/urandom | base64 -w0 | tr -dc 'A-Za-z0-9' | cut -c "1-$1"; }
cd "$demo/shop"
printf 'STRIPE_KEY=sk_%s_%s\nDEBUG=false\n' live "$(random 24)" >.env
printf 'port: 3000\ngithub_token: %s_%s\n' ghp "$(random 36)" >app.yml
random 40 >.ssh/id_ed25519
echo '# Shop' >README.md

# Prints a command and runs it in a directory. Some are meant to fail.
show() {
    printf '%s$ %s\n' "$1" "$2"
    (cd "$demo/$1" && eval "$2") 2>&1 || true
}

printf '\n== The real project; its secrets are random fakes\n'
show shop 'ls -A'
show shop 'cat .env app.yml'

printf '\n== Mount the view\n'
echo '$ veilfs mount --background shop safe'
veilfs mount --background "$demo/shop" "$demo/safe"

printf '\n== What an agent sees\n'
show safe 'ls -A'
show safe 'wc -c .env'
show safe 'cat app.yml'
show safe 'cat .ssh/id_ed25519'

printf '\n== The agent edits a masked file and .env; the real values stay\n'
show safe 'sed -i s/3000/8080/ app.yml; echo CACHE=on >> .env'
show shop 'cat .env app.yml'
show shop 'veilfs review --list'

printf '\n== The audit log\n'
show shop 'veilfs audit'
cd /
veilfs unmount "$demo/safe" 2>/dev/null
