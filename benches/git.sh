#!/usr/bin/env bash
# Times git in the view against git in the project, on a clone of REPOSITORY. Give it one with thousands of commits.
# VEILFS=path measures that program and builds nothing. HISTORY=N sets git.history.
origin=$(realpath "${1:?usage: benches/git.sh REPOSITORY}") || exit 2
# shellcheck source=benches/common.sh
. "$(dirname "$0")/common.sh"
if [[ -z ${VEILFS_BENCH_DIR:-} ]]; then
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  apart env -i PATH="$PATH" HOME="$work" VEILFS="$VEILFS" VEILFS_BENCH_DIR="$work" HISTORY="${HISTORY:-}" "$0" "$origin"
  exit
fi

cd "$VEILFS_BENCH_DIR"
git config --global user.name Bench
git config --global user.email bench@example.com
git clone -q "$origin" real
mkdir -p view .config/veilfs
[[ -z $HISTORY ]] || printf '[git]\nhistory = %d\n' "$HISTORY" >.config/veilfs/config.toml
# Git distrusts index entries that are as new as the index.
sleep 2
git -C real status >/dev/null

now() { echo "${EPOCHREALTIME/./}"; }
row() { printf '%-52s %s\n' "$1" "$2"; }
since() { row "$1" "$((($(now) - $2) / 1000)) ms"; }
median() { sort -n "$1" | awk '{ all[NR] = $1 } END { print all[int((NR + 1) / 2)] }'; }

start() {
  local began
  began=$(now)
  "$VEILFS" mount --background real view >/dev/null
  since "$1: ready" "$began"
  git -C view status --porcelain >changed
  since "$1: first git status done" "$began"
  [[ ! -s changed ]] || { echo 'the status is not clean' >&2 && exit 1; }
}

daemon() { pgrep -nx "$(basename "$VEILFS")"; }
# The daemon's CPU time, with that of its finished children, in clock ticks.
ticks() { awk '{ print $14 + $15 + $16 + $17 }' "/proc/$(daemon)/stat"; }

# Takes turns, so that a busy machine slows both sides alike.
compare() {
  local runs=$1 side began
  shift
  rm -f real.times view.times
  for _ in $(seq "$runs"); do
    for side in real view; do
      began=${EPOCHREALTIME/./}
      git -C "$side" "$@" >/dev/null
      echo $((${EPOCHREALTIME/./} - began)) >>"$side.times"
    done
  done
  row "git $*, median of $runs" "$(awk -v real="$(median real.times)" -v view="$(median view.times)" \
    'BEGIN { printf "%.1f ms, %.2f times native (%.1f ms)", view / 1000, view / real, real / 1000 }')"
}

# How long a commit in $1 takes to show in $2.
crossing() {
  local began
  echo "$1" >>"$1/crossing.txt"
  git -C "$1" add crossing.txt
  git -C "$1" commit -qm "From $1"
  began=$(now)
  until [[ $(git -C "$2" log -1 --format=%s) == "From $1" ]]; do sleep 0.01; done
  since "$3" "$began"
  sleep 3
}

row repository "$(git -C real rev-list --count HEAD) commits, $(git -C real ls-files | wc -l) files"
for which in first later; do
  began=$(now)
  # shellcheck disable=SC2016 # The sandbox's shell expands it.
  times=$(XDG_STATE_HOME=$PWD/run-state "$VEILFS" run -q --project real -- bash -c \
    'echo ${EPOCHREALTIME/./}; git status >/dev/null; echo ${EPOCHREALTIME/./}')
  row "$which run: the command starts" "$(((${times%%$'\n'*} - began) / 1000)) ms"
  row "$which run: its git status is done" "$(((${times##*$'\n'} - began) / 1000)) ms"
done
began=$(now)
start 'first mount'
before=-1
while [[ $before != "$(ticks)" ]] || pgrep -x -P "$(daemon)" git >/dev/null; do
  before=$(ticks)
  sleep 3
done
row 'history complete and idle, to within 3 s' "$((($(now) - began) / 1000000 - 3)) s, $before ticks of CPU"
row shadow "$(git -C view rev-list --count HEAD) commits, $(git -C view replace | wc -l) twins"
row 'state on disk' "$(du -sm .local/state/veilfs | cut -f 1) MB, beside $(du -sm real/.git | cut -f 1) MB of real .git"
"$VEILFS" unmount view 2>/dev/null

start 'later mount'
sleep 3
compare 101 status
compare 21 log -100 --stat
compare 21 diff HEAD~20
crossing view real "the agent's commit is in the project after"
crossing real view "the user's commit is in the view after"
before=$(ticks)
sleep 10
row 'CPU in 10 idle seconds' "$(($(ticks) - before)) ticks"
"$VEILFS" unmount view 2>/dev/null
