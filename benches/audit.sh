#!/usr/bin/env bash
# Reads a log of a million events in three modes, and prints the best of five runs. Needs GNU time.
# VEILFS=path measures that program and builds nothing.
# shellcheck source=benches/common.sh
. "$(dirname "$0")/common.sh"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
log=$work/audit.jsonl

# The hard case for a summary: 50 programs, 2,000 runs, and no path twice. The hashes are made up, so --check finds
# breaks, after all the hashing that a real log needs.
awk 'BEGIN {
  split("hidden emptied redacted refused alert", actions)
  for (i = 0; i < 1000000; i++) {
    printf "{\"v\":1,\"time\":\"2026-01-%02dT%02d:%02d:%02d.000Z\",\"run\":\"%08x\",\"action\":\"%s\",\"op\":\"open\",",
      1 + i / 86400, i / 3600 % 24, i / 60 % 60, i % 60, i / 500, actions[1 + int(i / 50) % 5]
    printf "\"path\":\"services/s%d/config/.env\",\"rule\":\".env\",\"pid\":%d,\"uid\":1000,", i, 1000 + i % 30000
    printf "\"command\":\"/usr/bin/tool%d -r --color=never KEY .\",\"count\":1,\"hash\":\"%032d\"}\n", i % 50, i
  }
}' >"$log"

# Prints "SECONDS USER SYSTEM KILOBYTES".
best() {
  for _ in 1 2 3 4 5; do
    command time --quiet --output "$work/time" --format '%e %U %S %M' "$@" >/dev/null || (($? == 1))
    cat "$work/time"
  done | sort -n | sed -n 1p
}

"$VEILFS" audit --audit-log "$log" --summary | sed -n 1p
read -r base _ < <(best sha256sum "$log")
printf '%s, which sha256sum reads in %s s\n\n%-20s %8s %14s %12s %9s\n' \
  "$(du -h "$log" | cut -f 1)" "$base" mode seconds '/ sha256sum' 'CPU seconds' 'peak MB'
for mode in --summary --html --check; do
  best "$VEILFS" audit --audit-log "$log" "$mode" |
    awk -v mode="$mode" -v base="$base" \
      '{ printf "%-20s %8.2f %14.2f %12.2f %9.1f\n", mode, $1, $1 / base, $2 + $3, $4 / 1024 }'
done
