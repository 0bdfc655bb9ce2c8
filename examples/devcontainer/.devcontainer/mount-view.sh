#!/usr/bin/env bash
# Runs on the host before each start of the container: mounts the view of PROJECT at VIEW, unless it is there.
set -euo pipefail
project=$1 view=$2

# findmnt also lists a view whose daemon has died, and stat tells the two apart.
if [[ $(findmnt --noheadings --output FSTYPE --mountpoint "$view") == fuse.veilfs ]] && stat -f "$view" &>/dev/null; then
  exit 0
fi
mkdir "$view" 2>/dev/null || true
# --allow-other, because the container's engine and its user are not the user who mounts.
exec veilfs mount --background --allow-other "$project" "$view"
