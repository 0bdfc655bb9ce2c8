#!/usr/bin/env bash
# Starts both devcontainer examples with `devcontainer up`, and checks what the agent's user can and cannot reach.
#
#   sudo debootstrap --variant=minbase --include=git trixie ROOTFS
#   sudo VEILFS=target/debug/veilfs tests/install/containers.sh ROOTFS
#
# Needs root, podman, runc and @devcontainers/cli. It uses no registry and no network, and keeps its images, mounts
# and state in a scratch directory.
# shellcheck disable=SC2016 # The single-quoted scripts are for the container's shell.
# shellcheck disable=SC2317 # Some functions are called only by name, through `check`.
set -euo pipefail

if [[ -z ${SCRATCH:-} ]]; then
  scratch=$(mktemp -d)
  trap 'rm -rf --one-file-system "$scratch"' EXIT
  SCRATCH=$scratch timeout 900 unshare --mount --net --pid --kill-child --mount-proc "$0" "$@"
  exit
fi

examples=$(realpath "$(dirname "$0")/../../examples")
rootfs=$(realpath "$1")
install -D "${VEILFS:-$(command -v veilfs)}" "$SCRATCH/bin/veilfs"
cd "$SCRATCH"
mkdir home
export HOME=$SCRATCH/home TMPDIR=$SCRATCH PATH=$SCRATCH/bin:$PATH CONTAINERS_CONF=$SCRATCH/containers.conf
unset XDG_STATE_HOME XDG_CONFIG_HOME

# Settings that also work where podman itself runs in a container or a small VM.
cat >"$CONTAINERS_CONF" <<END
[containers]
netns = "host"
default_ulimits = ["nofile=4096:4096", "nproc=1024:1024"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
tmp_dir = "$SCRATCH/tmp"
END
cat >bin/engine <<END
#!/bin/sh
exec podman --root "$SCRATCH/images" --runroot "$SCRATCH/run" --storage-driver vfs "\$@"
END
chmod +x bin/engine

# A stand-in for the examples' image, with its user. The setuid shell stands in for that user's sudo.
cp -a "$rootfs" base
chroot base useradd --create-home --uid 1000 vscode
install -m 4755 base/usr/bin/bash base/usr/local/bin/root-shell
tar -C base -c . | engine import --quiet - localhost/base >/dev/null
trap 'engine rm --all --force --time 0 >/dev/null' EXIT

key=sk_live_$(head -c 16 /dev/urandom | md5sum | cut -c 1-32)
token=ghp_$(head -c 16 /dev/urandom | sha1sum | cut -c 1-36)

up() {
  devcontainer up --docker-path engine --workspace-folder "$project" --update-remote-user-uid-default never \
    >up.log 2>&1 || { cat up.log && exit 1; }
}

agent() {
  devcontainer exec --docker-path engine --workspace-folder "$project" bash -ec "$1" 2>&1
}

failed=0
# holds WHAT COMMAND...
holds() {
  if "${@:2}" >out; then echo "ok    $1"; else echo "FAIL  $1" && cat out && failed=1; fi
}

# Makes a project that belongs to the container's user, from an example, and starts it.
start() {
  echo "$1"
  project=$SCRATCH/$1
  cp -r "$examples/$1" "$project"
  # The CLI asks podman for --userns=keep-id, which podman 4.3 offers only when rootless. The last flag wins.
  local config=$project/.devcontainer/devcontainer.json
  grep -q runArgs "$config" || sed -i 's|"image"|"runArgs": [], &|' "$config"
  sed -i 's|"image": ".*"|"image": "localhost/base"|; s|"runArgs": \[|&"--userns=host", |; s|, ]|]|' "$config"
  echo "STRIPE_KEY=$key" >"$project/.env"
  printf 'token: %s\nport: 3000\n' "$token" >"$project/app.yml"
  git -C "$project" init --quiet
  git -C "$project" add .env app.yml
  git -C "$project" -c user.name=Test -c user.email=test@example.com commit --quiet -m 'Open the shop'
  [[ ! -d $project/.devcontainer/veilfs ]] || cp bin/veilfs "$project/.devcontainer/veilfs/"
  chown -R 1000:1000 "$project"
  up
}

sees_no_secret() {
  agent 'set +e; cat .env app.yml; git log -p; cat /proc/[0-9]*/{root/var/lib/veilfs/project,cwd,fd/*}/.env
    grep -rsE "sk_live_|ghp_" /workspace /var/lib /home /tmp /run' >seen || true
  grep -q 'port: 3000' seen && ! grep -qF -e "$key" -e "$token" seen
}

committed() {
  for _ in {1..100}; do
    git -c safe.directory='*' -C "$project" log -1 --format=%s | grep -qx 'Add a note' && return
    sleep 0.1
  done
  return 1
}

common_checks() {
  holds 'the agent is an ordinary user in the view' agent '[[ $(id -u) == 1000 && $PWD == /workspace ]]'
  holds 'no secret can be read' sees_no_secret
  holds 'the agent edits and creates files' agent 'sed -i s/3000/8080/ app.yml; mkdir docs; echo note >docs/note'
  holds 'the edit lands and the token stays' diff "$project/app.yml" <(printf 'token: %s\nport: 8080\n' "$token")
  holds 'the agent has its own .env' agent 'echo A=1 >.env; [[ $(<.env) == A=1 ]]'
  holds 'the agent commits' agent 'git add docs; git -c user.name=Test -c user.email=test@example.com commit -m "Add a note"'
  holds 'the commit lands' committed
  holds 'every file still belongs to the user' diff /dev/null <(find "$project" ! -uid 1000 ! -name devcontainer-lock.json)
  holds 'the configuration cannot be changed' agent '! echo >>.devcontainer/devcontainer.json && ! mv .devcontainer d'
  engine stop --all --time 1 >/dev/null
  up
  holds 'the view is back after a restart' agent 'grep 8080 app.yml; [[ $(<.env) == A=1 ]]'
}

start devcontainer
common_checks
holds 'the container has no FUSE device and no CAP_SYS_ADMIN' \
  agent '[[ ! -e /dev/fuse ]] && ! setpriv --dump | grep sys_admin'
holds "the container's root sees no secret either" agent "root-shell -p -c '((EUID == 0)) && ! grep -r $key .'"
holds 'the host has the log' grep -q 'cat .env' <(veilfs audit --project "$project")
engine rm --all --force --time 0 >/dev/null
veilfs unmount "$project.view"

start devcontainer-feature
common_checks
holds 'the real project is out of reach' agent '! ls /var/lib/veilfs/project && ! umount -l /workspace'
holds 'the agent cannot become root' agent '[[ $(root-shell -p -c "echo \$EUID") == 1000 ]]'
holds 'root has the log' grep -q 'cat .env' <(engine exec --latest --user root veilfs-admin audit)
exit "$failed"
