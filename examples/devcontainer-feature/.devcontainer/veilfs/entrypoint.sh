#!/usr/bin/env bash
# Runs as root at each start of the container. If the mount fails, /workspace stays empty.
set -u

# Root's own directories only: the image may have put one that the agent can write on PATH.
env --ignore-environment PATH=/usr/local/bin:/usr/bin:/bin HOME=/root XDG_STATE_HOME=/var/lib/veilfs/state \
  veilfs mount --background --allow-other /var/lib/veilfs/project /workspace || veilfs doctor
exec "$@"
