#!/usr/bin/env bash
# Shows how the cost of an edit grows with the secrets in a file, and with the size of a log that both sides append to.
#
# VEILFS names the program.
# shellcheck source=benches/common.sh
. "$(dirname "$0")/common.sh"

if [[ -z ${BENCH_INSIDE:-} ]]; then
    dir=$(mktemp -d)
    trap 'rm -rf "$dir"' EXIT
    BENCH_INSIDE=$dir apart "$0"
    exit
fi

cd "$BENCH_INSIDE"
export XDG_STATE_HOME=$PWD/state XDG_CONFIG_HOME=$PWD/config
mkdir view

fresh_project() {
    rm -rf project state
    mkdir project
}

milliseconds() {
    local began=$EPOCHREALTIME
    "$@" >/dev/null 2>&1
    echo $(((${EPOCHREALTIME/./} - ${began/./}) / 1000))
}

kib_written() { awk '/^wchar/ { print int($2 / 1024) }' "/proc/$(pgrep -o -f '^veilfs mount')/io"; }

for count in ${COUNTS:-200 2000 20000}; do
    fresh_project
    seq "$count" | awk '{ printf "db%05d:\n  %s: tulip%05drose\n", $1, "password", $1 }' >project/db.yml
    "$VEILFS" mount --background project view >/dev/null
    save=$(milliseconds sed -i s/db/db/ view/db.yml)
    written=$(kib_written)
    "$VEILFS" unmount view
    "$VEILFS" mount --background project view >/dev/null
    echo "$count passwords: sed -i $save ms, $written KiB written; a later unmount $(milliseconds "$VEILFS" unmount view) ms"
done

fresh_project
printf 'token: %s_%s\n' ghp "$(head -c 99 /dev/urandom | base64 | tr -dc a-zA-Z0-9 | head -c 36)" >project/app.log
(set +o pipefail; yes 'GET /index.html 200 an ordinary line of a log' | head -c 1G >>project/app.log)
"$VEILFS" mount --background project view >/dev/null
both_append() {
    echo outside >>project/app.log
    tail -n 1 view/app.log
    echo inside >>view/app.log
}
echo "a 1 GiB log with a token, appended to on both sides: $(milliseconds both_append) ms, then $(milliseconds both_append) ms"
"$VEILFS" unmount view
