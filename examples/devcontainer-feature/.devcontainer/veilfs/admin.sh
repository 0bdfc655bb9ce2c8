#!/bin/sh
# veilfs in the real project, with its state: `veilfs-admin audit`, `veilfs-admin review`. It works for root only.
cd /var/lib/veilfs/project || exit
# Root's own directories only: the image may have put one that the agent can write on PATH.
export PATH=/usr/local/bin:/usr/bin:/bin HOME=/root XDG_STATE_HOME=/var/lib/veilfs/state
exec veilfs "$@"
