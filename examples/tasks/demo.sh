#!/bin/bash
# An integration test passes as a task, while the agent never sees its key.
# Works on a copy of app/, with a scratch home and a made-up key. Uses $VEILFS, or else veilfs from PATH.
set -euo pipefail

veilfs=$(realpath "$(command -v "${VEILFS:-veilfs}")")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -r "$(dirname "$0")/app" "$scratch/app"
mkdir "$scratch/home"
cd "$scratch/app"
export HOME=$scratch/home
unset XDG_CONFIG_HOME XDG_STATE_HOME

key=pay_$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
echo "PAYMENT_KEY=$key" >.env
printf %s "$key" | sha256sum >provider.sum
export PAYMENT_KEY=$key

echo "# The user approves the policy and its pinned files."
"$veilfs" trust

echo "# The agent works in the sandbox."
# shellcheck disable=SC2016 # The inner shell expands it.
"$veilfs" run -- bash -c '
  for command in "cat .env" "printenv PAYMENT_KEY" "./test.sh" "veilfs task test" \
    "echo env >>test.sh; veilfs task test"; do
    echo "\$ $command"
    eval "$command" || true
  done' 2>&1 </dev/null | tee "$scratch/transcript"

if grep -q "$key" "$scratch/transcript"; then
  echo "The key leaked."
  exit 1
fi
echo "# The key is nowhere in what the agent saw."
