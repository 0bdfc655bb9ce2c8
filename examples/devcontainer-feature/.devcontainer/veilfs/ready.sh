#!/usr/bin/env bash
# Holds back the project's own lifecycle commands until the view is there: tools do not wait for an entrypoint.
for _ in {1..600}; do
  mountpoint --quiet /workspace && exit 0
  sleep 0.1
done
echo "veilfs: /workspace is not mounted; the container's log says why" >&2
exit 1
