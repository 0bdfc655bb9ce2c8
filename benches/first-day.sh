#!/usr/bin/env bash
# Compares each project's test results in its real directory with those after `veilfs init` and `veilfs run`, and checks
# that planted secrets stay unreadable.
#
#   benches/first-day.sh DIR [NAME|URL|MIRROR]...
#
# DIR holds a throw-away checkout NAME of each project, and a script NAME.sh beside it. That script runs the tests in the
# checkout, and prints their result without timings, such as "349 passed". Its standard error goes to DIR/logs. A URL, or
# the path of a local mirror, is cloned into DIR first, and NAME.install is then run in the new checkout if it exists.
# With no NAME, every project that has a script is measured.
#
# The checkouts are changed: they get planted secrets and a new veilfs.toml. Each question of `init` is answered with
# Enter, or with FIRST_DAY_ALL=1 by --all. With FIRST_DAY_PLAIN=1 the tests also run under `veilfs run` with no set-up.
# VEILFS_PROGRAM names the program to measure.
set -euo pipefail

[[ $# -ge 1 ]] || { sed -n '2,14s/^# \?//p' "$0" >&2; exit 2; }
[[ $EUID -ne 0 ]] || { echo "run this as an ordinary user" >&2; exit 2; }
veilfs=$(realpath "$(command -v "${VEILFS_PROGRAM:-veilfs}")")
dir=$(realpath "$1")
shift
mkdir -p "$dir/logs"
scratch=$(mktemp -d)
trap 'chmod -R u+rwX "$scratch"; rm -rf "$scratch"' EXIT
export XDG_STATE_HOME=$scratch/state

random() { head -c 400 /dev/urandom | tr -dc A-Za-z0-9 | cut -c "1-$1"; }

# Puts secrets where developers have them: in an env file, a key file and a log, and one committed by mistake.
plant() {
    local stripe github plain password
    stripe=$(random 32) github=$(random 36) plain=$(random 40) password="Harbor$((RANDOM + 1000))!"
    printf '%s\n' "$stripe" "$github" "$plain" "$password" >"$scratch/planted"
    mkdir -p planted
    printf 'STRIPE_KEY=sk_%s_%s\nADMIN_PASSWORD=%s\n' live "$stripe" "$password" >planted/.env.local
    echo "$plain" >planted/id_ed25519
    echo "signed in with $password and $plain" >planted/debug.log
    echo "token: gh""p_$github" >planted/deploy.yml
    git add -f planted/deploy.yml
    git -c user.name=bench -c user.email=bench@example.com -c core.hooksPath=/dev/null commit -qm 'Add a token by mistake'
}

# Prints how many of the planted secrets `$@ SCRIPT` can read from the files and from git.
readable() {
    "$@" 'cat planted/* planted/.env.local; git show HEAD; git show HEAD:planted/deploy.yml; true' 2>/dev/null |
        { grep -aoFf "$scratch/planted" || true; } | sort -u | wc -l
}

# Prints the result of the project's tests under `$@ SCRIPT` on one line.
result() {
    local log=$dir/logs/$name.$1.log
    shift
    { timeout 1800 "$@" "$(cat "$dir/$name.sh")" 2>"$log" </dev/null || echo "(exit $?)"; } | xargs -d '\n'
}

measure() {
    local in_view=("$veilfs" run --quiet -- bash -c) native plain=- view leaks
    cd "$dir/$name"
    rm -f veilfs.toml
    plant
    trap 'git reset -q HEAD~; rm -r planted' EXIT
    native=$(result native bash -c)
    [[ -z ${FIRST_DAY_PLAIN:-} ]] || plain=$(XDG_STATE_HOME=$scratch/plain result plain "${in_view[@]}")
    script -qec "${veilfs@Q} init ${FIRST_DAY_ALL:+--all}" /dev/null <<<$'\n\n\n\n\n' >"$dir/logs/$name.init.log"
    view=$(result view "${in_view[@]}")
    leaks=$(readable "${in_view[@]}")
    echo "| $name | $(git rev-parse --short HEAD~) | $native | $plain | $view | $leaks of $(readable bash -c) |"
    [[ -n $native && $native == "$view" && $leaks == 0 ]] || touch "$scratch/failed"
}

names=("$@")
[[ $# -gt 0 ]] || mapfile -t names < <(basename -s .sh "$dir"/*.sh)
echo '| Project | Commit | Native | No set-up | After init | Planted secrets read |'
echo '|---|---|---|---|---|---|'
for name in "${names[@]}"; do
    if [[ $name == */* ]]; then
        source=$name name=$(basename "$name" .git)
        if [[ ! -d $dir/$name ]]; then
            git clone -q --no-hardlinks "$source" "$dir/$name"
            [[ ! -f $dir/$name.install ]] || (cd "$dir/$name" && bash -e "../$name.install" >"../logs/$name.install.log")
        fi
    fi
    [[ -f $dir/$name.sh ]] || { echo "install what $dir/$name needs, and write $dir/$name.sh" >&2; exit 2; }
    (measure)
done
[[ ! -e $scratch/failed ]]
