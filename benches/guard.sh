#!/usr/bin/env bash
# What the allow-lists add to a command and to a download, and how long `verify` takes. Best of five runs each.
# Needs curl, git and python3, whose http.server is the loopback server. VEILFS=path measures that program.
# shellcheck source=benches/common.sh
. "$(dirname "$0")/common.sh"

# Starts again with a home, an environment, processes and a network of its own.
if [[ -z ${WORK:-} || $$ != 1 ]]; then
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  env -i WORK="$work" HOME="$work/home" VEILFS="$VEILFS" PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin \
    unshare --map-root-user --mount --net --pid --kill-child --mount-proc bash "$0"
  exit
fi
ip link set lo up
mkdir -p "$HOME" "$WORK/project" "$WORK/site"
cd "$WORK/project"

TIMEFORMAT='%R %U %S'

# Runs the script $2 five times in a sandbox with the policy $1. Prints the microseconds of the quickest run, and the
# CPU microseconds of an average one, veilfs's own processes included.
best() {
  echo "$1" >"$WORK/policy.toml"
  { time VEILFS_LOG=error "$VEILFS" run --policy "$WORK/policy.toml" -- bash -ec "
    for _ in 1 2 3 4 5; do start=\${EPOCHREALTIME/./}; $2; echo \$((\${EPOCHREALTIME/./} - start)); done" \
    >"$WORK/runs" 2>&3; } 3>&2 2>"$WORK/time"
  awk -v least="$(sort -n "$WORK/runs" | sed -n 1p)" '{ print least, ($2 + $3) * 1e6 / 5 }' "$WORK/time"
}

# NAME, the times with a list, the times without, and the number of repeats in each.
row() {
  echo "$2 $3" | awk -v name="$1" -v n="$4" '{
    printf "%-34s %10.2f %9.2f %6.2f %13.2f\n", name, $3 / n / 1e3, ($1 - $3) / n / 1e3, $1 / $3, ($2 - $4) / n / 1e3
  }'
}
printf '%-34s %10s %9s %6s %13s\n' '' 'no list/ms' 'added/ms' ratio 'added CPU/ms'

others=$(printf "'^tool%d (build|test)', " {1..50})
compare() {
  local loop="for _ in {1..300}; do $3; done"
  row "$1" "$(best "commands.$2 = [$others '^true$']" "$loop")" "$(best '' "$loop")" 300
}
compare 'allowed command' allow /bin/true
compare 'supervised command' supervised /bin/true
compare 'allowed command, through bash -c' allow 'bash -c /bin/true'

truncate -s 512M "$WORK/site/large"
echo small >"$WORK/site/small"
python3 -m http.server --bind 127.0.0.1 --directory "$WORK/site" 8000 &>/dev/null &
until curl -sf -o /dev/null 127.0.0.1:8000/small; do sleep 0.1; done
fetch() {
  local curl="curl -sf -o /dev/null" url="'127.0.0.1:8000/$3?[1-$4]'"
  row "$1" "$(best "network.allow = ['127.0.0.1:8000']" "$curl $2 $url")" "$(best '' "$curl $url")" "$4"
}
fetch 'small request, forwarded port' '' small 100
fetch 'small request, proxy' "--noproxy ''" small 100
fetch '512 MiB, CONNECT' "-p --noproxy ''" large 1

verify() {
  git add -A && git -c user.name=bench -c user.email=bench@localhost -c gc.auto=0 commit -qm "$1"
  for _ in 1 2 3 4 5; do
    { time "$VEILFS" verify >/dev/null 2>&3; } 3>&2 2>&1
  done | awk -v name="$1" '
    NR == 1 { first = $1; first_cpu = $2 + $3 }
    NR == 1 || $1 < least { least = $1; cpu = $2 + $3 }
    END { printf "verify, %-13s first %.2f s (CPU %.2f s), best %.2f s (CPU %.2f s)\n", name, first, first_cpu, least, cpu }'
}
echo
git -c init.defaultBranch=main init -q
echo "KEY=$(head -c 24 /dev/urandom | base64)" >.env
printf "commands.allow = ['^git (status|log|show)']\nnetwork.allow = ['api.example.com']\n" >veilfs.toml
verify '2 files'
for dir in {1..200}; do
  mkdir "d$dir"
  seq -f "const value%.0f = compute($dir);" 3000 | split -l 30 --additional-suffix .js - "d$dir/"
done
verify '20,000 files'
