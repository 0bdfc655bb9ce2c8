#!/usr/bin/env bash
# Times workloads in the real directory, under `veilfs run` and `veilfs mount` (masking and audit on), through bindfs and
# under sandbox-runtime. Prints each as a ratio to the real directory.
#
#   benches/view.sh [PART...]      parts: tree large node cargo python files big start live (default: all)
#
# VEILFS names the program, BENCH_DIR where the downloaded trees are kept, ROUNDS how often each workload runs, and
# SIDES what is compared with the real directory.
# shellcheck disable=SC2016 # Quoted scripts are expanded by whatever runs them.
# shellcheck source=benches/common.sh
. "$(dirname "$0")/common.sh"

if [[ -z ${BENCH_INSIDE:-} ]]; then
    "$repo/.ci/need.sh" bindfs=bindfs rg=ripgrep node=nodejs npm=npm fusermount3=fuse3 bwrap=bubblewrap socat=socat \
        /usr/share/doc/python3-venv=python3-venv
    BENCH_INSIDE=1 apart "$0" "$@"
    exit
fi

dir=${BENCH_DIR:-$repo/target/bench}
rounds=${ROUNDS:-7}
read -ra sides <<<"native ${SIDES:-run mount bindfs srt}"
# What the workloads need besides their project. Both sandboxes may write here.
tools=$dir/tools
rm -rf "$dir/state"
mkdir -p "$dir"/{mount,bindfs,config/veilfs} "$tools"
export XDG_CONFIG_HOME=$dir/config npm_config_cache=$tools/npm-cache npm_config_update_notifier=false
# A sandbox drops these, so the other sides must not have them either.
unset CARGO_TARGET_DIR "${!PYTHON@}"
pnpm="env TMPDIR=$tools $tools/node_modules/.bin/pnpm install --silent --ignore-scripts --store-dir $tools/pnpm-store --cache-dir $tools/pnpm-cache"
printf '[paths]\nprivate = ["/scratch/"]\n[sandbox]\nwrite = ["%s"]\n' "$tools" >"$dir/config/veilfs/config.toml"
printf '{"network": {"allowedDomains": [], "deniedDomains": []},
  "filesystem": {"denyRead": [".env"], "allowWrite": [".", "%s"], "denyWrite": []}}' "$tools" >"$dir/srt.json"

prepare() {
    [[ -e $dir/prepared ]] && return
    echo "downloading the trees into $dir" >&2
    rm -rf "$dir"/{app,app-pnpm,tree,large,repository,crate,python,files}
    mkdir -p "$dir"/{app,app-pnpm,tree,large,repository,crate/src,python,files/scratch}
    npm install --silent --prefix "$tools" @anthropic-ai/sandbox-runtime pnpm@9
    (cd "$dir/app" && echo '{}' >package.json &&
        npm install --silent --ignore-scripts typescript@5.6.3 eslint@8.57.1 webpack@5.95.0 lodash@4.17.21 rxjs@7.8.1 &&
        npm ci --silent --ignore-scripts) # Fills the cache with what an offline run asks for.
    (cd "$dir/app-pnpm" && cp ../app/package.json . && $pnpm)
    # Out of node_modules, so that every rule applies to it, as to a project's own source.
    (cd "$dir/tree" && echo '{}' >package.json &&
        npm install --silent --ignore-scripts date-fns@3.6.0 core-js@3.38.1 rxjs@7.8.1 lodash@4.17.21 eslint@8.57.1 \
            webpack@5.95.0 jest@29.7.0 fp-ts@2.16.9 ramda@0.30.1 && mv node_modules source)
    (cd "$dir/tree" && find source -type f | sort | awk 'NR <= 5000' | tar cf "$tools/5000.tar" -T -)
    for copy in {1..8}; do cp -r "$dir/app/node_modules/typescript/lib" "$dir/large/$copy"; done
    cp -r "$dir/tree/source" "$dir/repository/"
    for project in large repository; do
        (cd "$dir/$project" && git init -q && git add -f . 2>/dev/null &&
            git -c user.name=bench -c user.email=bench@example.com -c gc.auto=0 commit -qm start && git repack -qad)
    done
    printf '[package]\nname = "sample"\nversion = "0.1.0"\nedition = "2021"\n[dependencies]\nregex = "1"\n[workspace]\n' >"$dir/crate/Cargo.toml"
    echo 'fn main() { println!("{}", regex::Regex::new("a+").unwrap().is_match("aa")); }' >"$dir/crate/src/main.rs"
    (cd "$dir/crate" && cargo build --quiet)
    (cd "$dir/python" && /usr/bin/python3 -m venv .venv && .venv/bin/pip -q install pytest==8.3.3 &&
        .venv/bin/pip -q download --no-deps --no-binary click click==8.1.7 && tar xf click-*.tar.gz --strip-components=1 --no-same-owner)
    for project in app app-pnpm tree large repository crate python files; do
        printf 'API_KEY=%s\n' "$(head -c 24 /dev/urandom | base64)" >"$dir/$project/.env"
    done
    touch "$dir/prepared"
}

mount_side() {
    case $1 in
    mount) XDG_STATE_HOME=$dir/state/mount "$VEILFS" mount --background "$project" "$dir/mount" >/dev/null 2>&1 ;;
    bindfs) bindfs --no-allow-other "$project" "$dir/bindfs" ;;
    esac
}

unmount_side() {
    case $1 in
    mount) XDG_STATE_HOME=$dir/state/mount "$VEILFS" unmount "$dir/mount" 2>/dev/null ;;
    bindfs) umount "$dir/bindfs" ;;
    esac
}

# Runs $script on one side after $before, in a view or sandbox of its own, and prints its microseconds. Starting and
# ending that view are not counted. With $warm, one run that is not timed comes first.
timed() {
    local at=$project wrapper=(bash -ec)
    case $1 in
    mount | bindfs) at=$dir/$1 ;;
    run) wrapper=(env XDG_STATE_HOME="$dir/state/run" "$VEILFS" run --quiet -- bash -ec) ;;
    srt) wrapper=("$tools/node_modules/.bin/srt" --settings "$dir/srt.json" -c) ;;
    esac
    local once="${before:-:}; began=\$EPOCHREALTIME; { $script; } >/dev/null; echo \$((\${EPOCHREALTIME/./} - \${began/./}))"
    [[ -z ${warm:-} ]] || once="{ $once; } >/dev/null; sleep 0.3; $once"
    sync -f "$dir"
    mount_side "$1"
    (cd "$at" && "${wrapper[@]}" "set -e; export LC_ALL=C; $once" </dev/null 2>>"$dir/errors.log") || echo failed
    unmount_side "$1"
}

median() { sort -n | awk '/failed/ { bad = 1 } { all[NR] = $1 } END { print bad ? 0 : all[int((NR + 1) / 2)] }'; }

# row NAME SCRIPT. The sides take turns in each round.
row() {
    local script=$2 side round native
    local -A times=()
    for ((round = 0; round < rounds; round++)); do
        for side in "${sides[@]}"; do times[$side]+="$(timed "$side")"$'\n'; done
    done
    native=$(printf %s "${times[native]}" | median)
    printf '%-38s %8.0f ms' "$1" "${native}e-3"
    for side in "${sides[@]:1}"; do
        printf %s "${times[$side]}" | median | awk -v native="$native" '{ printf " %8s", $1 && native ? sprintf("%.2f", $1 / native) : "failed" }'
    done
    echo
}

daemon() { pgrep -o -f '^veilfs mount'; }
resident() { awk '/^RssAnon/ { printf "%.1f", $2 / 1024 }' "/proc/$(daemon)/status"; }
search='rg -uuu -c needle_in_a_haystack * || (($? == 1))'

part_tree() {
    project=$dir/tree
    warm=1 row "find, warm" 'find .'
    warm=1 row "stat of every file, warm" 'find . -printf "%s"'
    warm=1 row "rg, warm" "$search"
    row "rg, first, at once" "$search"
    project=$dir/repository
    before='sleep 3' row "rg, first, after 3 idle seconds" "$search"
    warm=1 row "git status, warm, 10 times" 'for _ in {1..10}; do git status; done'
}

part_large() {
    project=$dir/large
    row "rg, large files, first, at once" "$search"
    before='sleep 3' row "rg, large files, after 3 idle seconds" "$search"
}

part_node() {
    project=$dir/app
    warm=1 row "node loading packages, warm" "node -e \"for (const name of ['typescript', 'eslint', 'webpack', 'lodash', 'rxjs']) require(name)\""
    row "npm ci, offline" "npm ci --offline --cache $tools/npm-cache --silent --ignore-scripts --no-audit --no-fund"
    project=$dir/app-pnpm
    before='rm -rf node_modules' row "pnpm install, offline" "$pnpm --offline --frozen-lockfile"
}

part_cargo() {
    project=$dir/crate
    before='rm -rf target/*' row "cargo build, clean" 'cargo build --quiet --offline'
    warm=1 before='echo >>src/main.rs' row "cargo build, incremental" 'cargo build --quiet --offline'
}

part_python() {
    project=$dir/python
    warm=1 row "pytest, warm" 'PYTHONPATH=src .venv/bin/python -m pytest -q tests'
}

part_files() {
    project=$dir/files
    local place unpack="tar xf $tools/5000.tar --no-same-owner -C"
    for place in . scratch; do
        local where=${place/scratch/, private directory}
        before="rm -rf $place/source" row "tar -x of 5,000 files${where#.}" "$unpack $place"
        before="rm -rf $place/source; $unpack $place" row "rm -rf of them${where#.}" "rm -rf $place/source"
    done
}

part_big() {
    project=$dir/files
    # With no first line, this would be a damaged archive, which the view withholds.
    (set +o pipefail; while echo && cat "$tools/5000.tar"; do :; done 2>/dev/null | head -c 512M >"$project/big")
    warm=1 row "512 MiB read, warm" 'dd if=big of=/dev/null bs=1M'
    rm "$project/big"
    before='rm -f written' row "512 MiB write" 'dd if=/dev/zero of=written bs=1M count=512'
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
            mount_side mount
            ready+="$((${EPOCHREALTIME/./} - ${began/./}))"$'\n'
            unmount_side mount
        done
        (ulimit -n 1024 && mount_side mount)
        find "$dir/mount" -printf '%s' >/dev/null
        local listed ticks
        listed=$(resident)
        rg -uuu -c needle "$dir/mount" || true
        sleep 2
        ticks=$(awk '{ print $14 + $15 }' "/proc/$(daemon)/stat")
        sleep 2
        printf '%6d files: ready in %.0f ms; %s MiB with all listed, %s MiB with all read; %d ticks of CPU in 2 idle seconds\n' \
            "$count" "$(printf %s "$ready" | median)e-3" "$listed" "$(resident)" $(($(awk '{ print $14 + $15 }' "/proc/$(daemon)/stat") - ticks))
        unmount_side mount
    done
}

part_live() {
    project=$dir/files
    echo >"$project/edited"
    mount_side mount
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
    ' "$project/edited" "$dir/mount/edited"

    (set +o pipefail; yes 'GET /index.html 200 an ordinary line of a log' | head -c 1G >"$project/grows.log")
    local began=$EPOCHREALTIME first
    sleep 0.1
    tail -n 1 "$dir/mount/grows.log" >/dev/null
    first=$((${EPOCHREALTIME/./} - ${began/./} - 100000))
    began=$EPOCHREALTIME
    for _ in {1..100}; do
        echo more >>"$project/grows.log"
        tail -n 1 "$dir/mount/grows.log" >/dev/null
    done
    printf 'the end of a growing 1 GiB log: %.0f ms at first, then %.1f ms\n' "${first}e-3" "$((${EPOCHREALTIME/./} - ${began/./}))e-5"
    unmount_side mount
    rm "$project/grows.log" "$project/edited"
}

prepare
echo "$(find "$dir/tree" -type f | wc -l) files, $(du -sm --apparent-size "$dir/tree" | cut -f1) MiB; $(nproc) cores; median of $rounds"
printf '%-38s %11s' workload native
printf ' %8s' "${sides[@]:1}"
echo
(($#)) || set -- tree large node cargo python files big start live
for part; do "part_$part"; done
