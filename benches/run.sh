#!/bin/bash
# What `veilfs run` and `veilfs task` add to a command, on a small git project with a scratch home.
# Usage: [VEILFS=path] [RUNS=40] benches/run.sh
# shellcheck source=benches/common.sh
. "$(dirname "$0")/common.sh"
runs=${RUNS:-40}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export HOME=$scratch/home PATH=/usr/local/bin:/usr/bin:/bin
unset XDG_CONFIG_HOME XDG_STATE_HOME
mkdir -p "$HOME" "$scratch/plain/src"

cd "$scratch/plain"
for i in $(seq 200); do seq "$i" $((i + 400)) >"src/file$i.txt"; done
echo "API_KEY=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')" >.env
cp -r . ../repository
cd ../repository
git init -q
git add src
git -c user.name=bench -c user.email=bench@example.com commit -qm start
cat >../task.toml <<'TOML'
[secrets]
API_KEY = { dotenv = ".env", key = "API_KEY" }
[tasks.nothing]
command = ["true"]
secrets = ["API_KEY"]
TOML
printf '[network]\nallow = ["example.com"]\n[commands]\nallow = ["^ls"]\n' >../lists.toml

# Prints the median and the best of $runs runs, after one that warms up.
measure() {
  local label=$1 start
  shift
  timeout 60 "$@" >/dev/null
  for _ in $(seq "$runs"); do
    start=${EPOCHREALTIME/./}
    "$@" >/dev/null
    echo $((${EPOCHREALTIME/./} - start))
  done | sort -n | awk -v label="$label" '{ t[NR] = $1 / 1000 }
    END { printf "%-42s median %6.1f ms   best %6.1f ms\n", label, t[int((NR + 1) / 2)], t[1] }'
}

measure "true" /usr/bin/true
measure "empty namespaces (unshare)" unshare --user --map-root-user --mount --pid --fork --ipc true
measure "run, no repository" "$VEILFS" run -q --project ../plain -- true
measure "run, git repository" "$VEILFS" run -q -- true
measure "run, git repository, claude profile" "$VEILFS" run -q --agent claude -- true
measure "run, git repository, both allow-lists" "$VEILFS" run -q --policy ../lists.toml -- true
measure "task" "$VEILFS" task --policy ../task.toml nothing </dev/null
