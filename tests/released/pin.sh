#!/usr/bin/env bash
# Pins a release: works on a small project with that release's program, and keeps what the program stored and printed.
#
#     tests/released/pin.sh PROGRAM NAME
#
# It writes tests/released/releases/NAME.tar.gz, and from then on the tests run on that release too. The archive is the
# user's home directory:
#
#     .local/state/veilfs/   all that the program stored
#     seen/                  what the agent read in the view
#     printed/               each command's JSON output
#
# It is an archive because git can track neither a directory named .git nor the modes of files.
set -euo pipefail
(($# == 2)) || { echo "usage: $0 PROGRAM NAME" >&2; exit 2; }
here=$(dirname "$(realpath "$0")")

# Start again in namespaces of our own, where /srv can be an empty directory in memory.
if [[ -z ${PINNING:-} ]]; then
    as_root=()
    ((EUID == 0)) || as_root=(--map-root-user)
    exec env -i PINNING=1 LANG=C.UTF-8 PATH=/srv/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin timeout -s KILL 300 \
        unshare "${as_root[@]}" --mount --net --pid --kill-child --mount-proc "$here/pin.sh" "$(realpath "$1")" "$2"
fi
out=$here/releases/$2.tar.gz
[[ ! -e $out ]] || { echo "$out exists, and a pinned release never changes" >&2; exit 2; }
ip link set lo up
mount -t tmpfs none /srv
install -D "$1" /srv/bin/veilfs
# shellcheck source=tests/released/project.sh
source "$here/project.sh"

agent() { veilfs run --quiet --agent robot -- bash -ec "$(declare -f commit edit_project); $1"; }
describe_project() {
    git for-each-ref
    git ls-files --stage
    find . -name .git -prune -o -type f -print0 | sort -z | xargs -0 sha256sum
}

create_project
echo '{"login": 1}' >~/.robot.json
veilfs trust
COURIER=$TASK_VALUE veilfs task ship
agent edit_project
agent 'sed -i s/false/true/ .env; echo CACHE=on >>.env; echo "use nix" >.envrc'
agent 'echo "{\"login\": 2}" >~/.robot.json; echo remember >~/memory; ! cat conf/prod/key; ! rm veilfs.toml'
agent 'echo unfinished >>README.md; git stash -q'
stage_a_note
# This commit is held, because it puts a secret in a file that was never committed.
agent 'git add local.yml; commit -m "Add local settings" local.yml'
veilfs task --approve check
mkdir ~/seen
for file in app.yml untouched.yml db.yml receipt.txt fixture.yml .env; do agent "cat $file" >~/seen/"$file"; done
agent 'git log --format="%H %s" HEAD~' >~/seen/log

# The state is packed first, so that it is just as the last session left it.
pack=(tar --sort=name --owner=0 --group=0 --numeric-owner -C "$HOME" -f /srv/home.tar)
"${pack[@]}" --create .
describe_project >/srv/left
write_json ~/printed
"${pack[@]}" --append ./printed
{
    cat /srv/home.tar
    git --git-dir ~/.local/state/veilfs/shop-*/overlay/.git cat-file --batch-all-objects --batch
} | holds_no_secret

# The tests build the project without veilfs, so check that they get the same one.
cd /
rm -rf "$PROJECT"
rebuild_project
describe_project | diff /srv/left -

mkdir -p "$here/releases"
gzip -9 </srv/home.tar >"$out"
