#!/usr/bin/env bash
# The project that a release is pinned on. Both pin.sh and the tests source this file.
#
# The project holds fake secrets, so it is not among the fixtures. The tests build it again with `rebuild_project`,
# which gives the same files and commit ids that the release left behind. Every pinned release depends on that, so do
# not change what these functions write.

# The state directory's name, and some of what it holds, depend on these paths.
export HOME=/srv/home
PROJECT=/srv/shop

# Prints 36 letters and digits that look random, and are the same for the same word.
noise() { printf %s "$1" | sha512sum | base64 -w 0 | sha512sum | tr a-f 'kQzRwT' | cut -c 1-36; }

TOKEN=ghp_$(noise edited)
UNTOUCHED_TOKEN=ghp_$(noise untouched)
REMOVED_TOKEN=ghp_$(noise removed)
DELETED_TOKEN=ghp_$(noise deleted)
UNCOMMITTED_TOKEN=ghp_$(noise uncommitted)
ENV_KEY=sk_live_$(noise env)
TASK_VALUE=$(noise task)
WEAK=$(printf %s tulip garden 42)
ENV_WEAK=$(printf %s maple river 77)

# Commits at a fixed time, so that the commit's id is always the same.
commit() { GIT_AUTHOR_DATE='1767225600 +0000' GIT_COMMITTER_DATE='1767225600 +0000' git commit -q "$@"; }

# What the user has before veilfs first runs. It leaves the shell in the project.
create_project() {
    mkdir -p "$HOME" "$PROJECT"/{conf/prod,scripts}
    printf '[user]\nname = Test\nemail = test@example.com\n' >"$HOME/.gitconfig"
    cd "$PROJECT" || return
    cat >veilfs.toml <<'POLICY'
[paths]
hide = ["/conf/prod/"]

[redact]
env_files = "keys"

[agents.robot]
sync = ["~/.robot.json"]

[secrets]
COURIER = { env = "COURIER" }

[tasks.ship]
command = ["sh", "-c", "echo sent $COURIER today > receipt.txt"]
secrets = ["COURIER"]

[tasks.check]
command = ["sh", "scripts/check.sh"]
pinned = ["scripts/"]
POLICY
    printf 'STRIPE_KEY=%s\nURL=postgres://app:%s@db/shop\nDEBUG=false\n' "$ENV_KEY" "$ENV_WEAK" >.env
    printf 'name: shop\ntoken: %s\nport: 3000\n' "$TOKEN" >app.yml
    printf 'token: %s\n' "$UNTOUCHED_TOKEN" >untouched.yml
    printf '# Shop\n' >README.md
    printf 'echo checked\n' >scripts/check.sh
    noise hidden >conf/prod/key
    git init -q --initial-branch=main --object-format=sha1
    git add -A
    commit -m 'Open the shop'
    printf 'host: db\npassword: %s\nport: 5432\n' "$WEAK" >db.yml
    printf 'name: ci\ntoken: %s\njobs: 2\n' "$REMOVED_TOKEN" >ci.yml
    printf 'name: old\ntoken: %s\n' "$DELETED_TOKEN" >old.yml
    printf 'token: %s\n' "$UNCOMMITTED_TOKEN" >local.yml
}

# The agent's changes that reach the project. They have the same result in the view and in the real directory.
edit_project() {
    sed -i s/3000/4000/ app.yml
    commit -am 'Change the port'
    sed -i 's/password: //' db.yml
    sed -i /token/d ci.yml
    rm old.yml
    printf 'password: %s\n' made4up2test >fixture.yml
}

# The user stages a file and does not commit it.
stage_a_note() {
    echo note >note.txt
    git add note.txt
}

# Builds the project as pin.sh leaves it, without veilfs.
rebuild_project() {
    create_project
    edit_project
    echo "sent $TASK_VALUE today" >receipt.txt
    stage_a_note
}

# Fails if standard input holds one of the fake secrets.
holds_no_secret() {
    ! grep -aF -e "$TOKEN" -e "$UNTOUCHED_TOKEN" -e "$REMOVED_TOKEN" -e "$DELETED_TOKEN" -e "$UNCOMMITTED_TOKEN" \
        -e "$ENV_KEY" -e "$TASK_VALUE" -e "$WEAK" -e "$ENV_WEAK" -e "$(noise hidden)"
}

# Writes each command's JSON output to a file in the directory $1.
write_json() {
    mkdir -p "$1"
    veilfs review --json >"$1/review.json"
    veilfs audit --json >"$1/audit.json"
    veilfs audit --json --summary >"$1/audit-summary.json"
    veilfs audit --json --check >"$1/audit-check.json"
    veilfs scan --json >"$1/scan.json"
    for path in app.yml .env conf/prod/key veilfs.toml .git README.md; do
        veilfs explain --json "$path"
    done >"$1/explain.json"
    veilfs task --json >"$1/task.json"
    # These two exit with 1 when they have a finding, and print the same fields.
    veilfs verify --json >"$1/verify.json" || (($? == 1))
    veilfs doctor --json >"$1/doctor.json" || (($? == 1))
}
