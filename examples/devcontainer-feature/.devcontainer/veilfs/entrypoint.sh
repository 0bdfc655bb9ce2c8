#!/bin/sh
# Runs as root at each start of the container. If the mount fails, /workspace stays empty.
/usr/local/bin/veilfs-admin mount --background --allow-other . /workspace || /usr/local/bin/veilfs-admin doctor
exec "$@"
