#!/usr/bin/env bash
# Runs as root while the image is built.
set -euo pipefail
cd "$(dirname "$0")"

fail() {
  echo "veilfs: $1" >&2
  exit 1
}

[[ $(id -u "${_REMOTE_USER:-root}") != 0 ]] || fail 'root can reach the real project; set "remoteUser" to an ordinary user'
[[ -f veilfs ]] || fail 'copy the veilfs program into .devcontainer/veilfs/ first'
install -m 755 veilfs /usr/local/bin/veilfs
veilfs --version || fail 'this build of veilfs does not run in the image; use a newer image, or build veilfs on this one'

install -m 755 admin.sh /usr/local/bin/veilfs-admin
install -D -m 755 entrypoint.sh /usr/local/libexec/veilfs-entrypoint
install -D -m 755 ready.sh /usr/local/libexec/veilfs-ready
# The mode of this directory is what keeps the agent's user from the real project and from the state.
install -d -m 700 /var/lib/veilfs
install -d /workspace
