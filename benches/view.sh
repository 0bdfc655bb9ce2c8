#!/usr/bin/env bash
# Times workloads in the real directory, through veilfs (default policy, masking and audit on) and through bindfs,
# and through agentignore and airgap where they are installed. Prints each as a ratio to the real directory.
#
#   benches/view.sh [PART...]      parts: tree node cargo files big start live (default: all)
#
# VEILFS names the program, BENCH_DIR where the downloaded trees are kept, ROUNDS how often each workload runs.
# shellcheck disable=SC2016 # Quoted scripts are expanded by whatever runs them.
set -euo pipefail
export LC_ALL=C
top=$(cd "$(dirname "$0")/.." && pwd)

if [[ -z ${BENCH_INSIDE:-} ]]; then
    "$top/.ci/need.sh" bindfs=bindfs rg=ripgrep node=nodejs npm=npm fusermount3=fuse3
    if [[ -z ${VEILFS:-} ]]; then
        cargo build --quiet --release --manifest-path "$top/Cargo.toml"
        export VEILFS=${CARGO_TARGET_DIR:-$top/target}/release/veilfs
    fi
    as_root=()
    ((EUID == 0)) || as_root=(--map-root-user)
    BENCH_INSIDE=1 exec unshare "${as_root[@]}" --mount --pid --kill-child --mount-proc "$0" "$@"
fi

dir=${BENCH_DIR:-$top/target/bench}
rounds=${ROUNDS:-7}
mkdir -p "$dir"/{veilfs,bindfs,agentignore}
export XDG_STATE_HOME=$dir/state XDG_CONFIG_HOME=$dir/config npm_config_cache=$dir/npm-cache npm_config_update_notifier=false
unset CARGO_TARGET_DIR
rm -rf "$XDG_STATE_HOME"
sides=(native veilfs bindfs)
for peer in agentignore airgap; do
    if command -v $peer >/dev/null; then sides+=("$peer"); fi
done

prepare() {
    [[ -e $dir/prepared ]] && return
    echo "downloading the trees into $dir" >&2
    rm -rf "$dir"/{app,tree,crate,files}
    mkdir -p "$dir"/{app,crate/src,files}
    (cd "$dir/app" && echo '{}' >package.json &&
        npm install --silent --ignore-scripts typescript@5.6.3 eslint@8.57.1 webpack@5.95.0 lodash@4.17.21 rxjs@7.8.1 &&
        npm ci --silent --ignore-scripts) # Fills the cache with what an offline run asks for.
    # Out of node_modules, so that every rule applies to it, as to a project's own source.
    (mkdir "$dir/tree" && cd "$dir/tree" && echo '{}' >package.json &&
        npm install --silent --ignore-scripts date-fns@3.6.0 core-js@3.38.1 rxjs@7.8.1 lodash@4.17.21 eslint@8.57.1 \
            webpack@5.95.0 jest@29.7.0 fp-ts@2.16.9 ramda@0.30.1 && mv node_modules source)
    (cd "$dir/tree" && find source -type f | sort | awk 'NR <= 5000' | tar cf "$dir/5000.tar" -T -)
    printf '[package]\nname = "sample"\nversion = "0.1.0"\nedition = "2021"\n[dependencies]\nregex = "1"\n[workspace]\n' >"$dir/crate/Cargo.toml"
    echo 'fn main() { println!("{}", regex::Regex::new("a+").unwrap().is_match("aa")); }' >"$dir/crate/src/main.rs"
    (cd "$dir/crate" && cargo fetch --quiet)
    for project in app tree crate files; do
        printf 'API_KEY=%s\n' "$(head -c 24 /dev/urandom | base64)" >"$dir/$project/.env"
    done
    touch "$dir/prepared"
}

mount_side() {
    case $1 in
    veilfs) "$VEILFS" mount --background "$project" "$dir/veilfs" >/dev/null ;;
    bindfs) bindfs --no-allow-other "$project" "$dir/bindfs" ;;
    agentignore)
        agentignore mount "$project" "$dir/agentignore" >/dev/null 2>&1 &
        until mountpoint -q "$dir/agentignore"; do sleep 0.01; done
        ;;
    esac
}

unmount_side() {
    case $1 in
    veilfs) "$VEILFS" unmount "$dir/veilfs" 2>/dev/null ;;
    bindfs | agentignore) umount "$dir/$1" ;;
    esac
}

# Runs $script on one side after $before, and prints its microseconds.
timed() {
    local at=$dir/$1 wrapper=()
    [[ $1 == native || $1 == airgap ]] && at=$project
    # airgap mounts for one command only, so its caches are warmed by a first run.
    [[ $1 == airgap ]] && wrapper=(airgap --allow-unknown-program)
    local once="${before:-:}; began=\$EPOCHREALTIME; { $script; } >/dev/null; echo \$((\${EPOCHREALTIME/./} - \${began/./}))"
    [[ $1 == airgap && -z ${fresh:-} ]] && once="{ $once; } >/dev/null; $once"
    (cd "$at" && SIDE=$1 "${wrapper[@]}" bash -ec "$once" </dev/null 2>/dev/null) || echo failed
}

median() { sort -n | awk '/failed/ { bad = 1 } { all[NR] = $1 } END { print bad ? 0 : all[int((NR + 1) / 2)] }'; }

# row NAME SCRIPT. The sides take turns in each round. With $fresh, each run has a new mount; otherwise one run warms it.
row() {
    local script=$2 side round
    local -A times=()
    for side in "${sides[@]}"; do
        [[ -n ${fresh:-} ]] || { mount_side "$side" && timed "$side" >/dev/null; }
    done
    for ((round = 0; round < rounds; round++)); do
        for side in "${sides[@]}"; do
            # Lets the other sides finish with what the last run changed.
            [[ -z ${pause:-} ]] || { sync -f "$dir" && sleep "$pause"; }
            [[ -z ${fresh:-} ]] || mount_side "$side"
            times[$side]+="$(timed "$side")"$'\n'
            [[ -z ${fresh:-} ]] || unmount_side "$side"
        done
    done
    local native
    native=$(printf %s "${times[native]}" | median)
    printf '%-34s %8.0f ms' "$1" "${native}e-3"
    for side in "${sides[@]:1}"; do
        printf %s "${times[$side]}" | median | awk -v native="$native" '{ printf " %11s", $1 ? sprintf("%.2f", $1 / native) : "failed" }'
        [[ -n ${fresh:-} ]] || unmount_side "$side"
    done
    echo
}

daemon() { pgrep -o -f '^veilfs mount'; }
resident() { awk '/^RssAnon/ { printf "%.1f", $2 / 1024 }' "/proc/$(daemon)/status"; }

part_tree() {
    project=$dir/tree
    row "find, warm" 'find .'
    row "stat of every file, warm" 'find . -printf "%s"'
    row "rg, warm" 'rg -uuu -c needle_in_a_haystack . || true'
    fresh=1 row "rg, first after mounting" 'rg -uuu -c needle_in_a_haystack . || true'
}

part_node() {
    project=$dir/app
    row "node loading packages, warm" "node -e \"for (const name of ['typescript', 'eslint', 'webpack', 'lodash', 'rxjs']) require(name)\""
    fresh=1 pause=0.1 row "npm ci, offline" 'npm ci --offline --silent --ignore-scripts --no-audit --no-fund'
}

part_cargo() {
    project=$dir/crate
    before='echo >>src/main.rs' pause=0.3 row "cargo build, incremental" 'cargo build --quiet --offline --target-dir target/$SIDE'
}

part_files() {
    project=$dir/files
    fresh=1 pause=0.1 before='rm -rf source' row "tar -x of 5,000 files" "tar xf $dir/5000.tar --no-same-owner"
    rm -rf "$project/source"
    fresh=1 pause=0.1 before="tar xf $dir/5000.tar --no-same-owner" row "rm -rf of them" 'rm -rf source'
}

part_big() {
    project=$dir/files
    (set +o pipefail; while cat "$dir/5000.tar"; do :; done 2>/dev/null | head -c 512M >"$project/big")
    row "512 MiB read, warm" 'dd if=big of=/dev/null bs=1M'
    rm "$project/big"
    fresh=1 pause=0.1 before='rm -f written' row "512 MiB write" 'dd if=/dev/zero of=written bs=1M count=512'
    rm -f "$project/written"
}

part_start() {
    local count began
    for count in 30000 100000 300000; do
        project=$dir/many-$count
        if [[ ! -e $project ]]; then
            mkdir "$project.new"
            (cd "$project.new" && seq $((count / 10)) | awk '{ print "pkg" int($1 / 50) "/module" $1 }' | xargs mkdir -p &&
                seq 10 $((count + 9)) | awk '{ d = int($1 / 10); print "pkg" int(d / 50) "/module" d "/source_file_" $1 ".ts" }' |
                xargs sh -c 'for file; do echo "export {};" >"$file"; done' sh)
            mv "$project.new" "$project"
        fi
        find "$project" >/dev/null
        local ready=
        for _ in 1 2 3 4 5; do
            began=$EPOCHREALTIME
            mount_side veilfs
            ready+="$((${EPOCHREALTIME/./} - ${began/./}))"$'\n'
            unmount_side veilfs
        done
        (ulimit -n 1024 && mount_side veilfs)
        find "$dir/veilfs" -printf '%s' >/dev/null
        local listed ticks
        listed=$(resident)
        rg -uuu -c needle "$dir/veilfs" || true
        sleep 2
        ticks=$(awk '{ print $14 + $15 }' "/proc/$(daemon)/stat")
        sleep 2
        printf '%6d files: ready in %.0f ms; %s MiB with all listed, %s MiB with all read; %d ticks of CPU in 2 idle seconds\n' \
            "$count" "$(printf %s "$ready" | median)e-3" "$listed" "$(resident)" $(($(awk '{ print $14 + $15 }' "/proc/$(daemon)/stat") - ticks))
        unmount_side veilfs
    done
}

part_live() {
    project=$dir/files
    echo >"$project/edited"
    mount_side veilfs
    # Polls with stat, which the kernel answers from its cache until the daemon drops that.
    node -e '
        const fs = require("fs"), [real, view] = process.argv.slice(1), waits = [];
        for (let size = 2; size < 1002; size++) {
            fs.statSync(view);
            const began = performance.now();
            fs.appendFileSync(real, "x");
            while (fs.statSync(view).size !== size);
            waits.push(performance.now() - began);
            Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 3);
        }
        waits.sort((a, b) => a - b);
        console.log(`an outside edit shows in ${waits[500].toFixed(1)} ms at the median, ${waits[990].toFixed(1)} ms at p99`);
    ' "$project/edited" "$dir/veilfs/edited"

    (set +o pipefail; yes 'GET /index.html 200 an ordinary line of a log' | head -c 1G >"$project/grows.log")
    local began=$EPOCHREALTIME first
    sleep 0.1
    tail -n 1 "$dir/veilfs/grows.log" >/dev/null
    first=$((${EPOCHREALTIME/./} - ${began/./} - 100000))
    began=$EPOCHREALTIME
    for _ in {1..100}; do
        echo more >>"$project/grows.log"
        tail -n 1 "$dir/veilfs/grows.log" >/dev/null
    done
    printf 'the end of a growing 1 GiB log: %.0f ms at first, then %.1f ms\n' "${first}e-3" "$((${EPOCHREALTIME/./} - ${began/./}))e-5"
    unmount_side veilfs
    rm "$project/grows.log" "$project/edited"
}

prepare
echo "$(find "$dir/tree" -type f | wc -l) files, $(du -sm --apparent-size "$dir/tree" | cut -f1) MiB; $(nproc) cores; median of $rounds"
printf '%-34s %11s' workload native
printf ' %11s' "${sides[@]:1}"
echo
(($#)) || set -- tree node cargo files big start live
for part; do "part_$part"; done
