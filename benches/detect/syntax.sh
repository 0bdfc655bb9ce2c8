#!/usr/bin/env bash
# Checks that masking breaks no syntax. Each DIR is mounted, and each masked file in it that parses natively must parse
# in the view too. A masked binary file is listed, to judge by eye: only a real secret may change one.
#
#   benches/detect/syntax.sh DIR…
#
# Needs jq, node, python3, ruby, rustfmt and xmllint. VEILFS=path checks that program and builds nothing.
(($#)) || { echo 'usage: benches/detect/syntax.sh DIR…' >&2 && exit 2; }
for program in jq node python3 ruby rustfmt xmllint; do
  command -v "$program" >/dev/null || { echo "install $program first" >&2 && exit 2; }
done
# shellcheck source=benches/common.sh
. "$(dirname "$0")/../common.sh"
export LC_ALL=C.UTF-8
if [[ -z ${VEILFS_BENCH_DIR:-} ]]; then
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  apart env -i PATH="$PATH" HOME="$work" RUSTUP_HOME="${RUSTUP_HOME:-$HOME/.rustup}" VEILFS="$VEILFS" \
    VEILFS_BENCH_DIR="$work" "$0" "$@"
  exit
fi

language() {
  case ${1,,} in
    *.sh | *.bash) echo shell ;;
    *.rb | *.rake | *.gemspec | */gemfile | */rakefile) echo ruby ;;
    *.py) echo python ;;
    *.js | *.mjs | *.cjs) echo javascript ;;
    *.rs) echo rust ;;
    *.json | *.har | *.tfstate | *.ipynb) echo json ;;
    *.yml | *.yaml) echo yaml ;;
    *.xml | *.csproj | *.plist | *.config | *.svg) echo xml ;;
    *)
      case $(head -c 80 "$1" | tr -d '\0' | head -n 1) in
        $'\x7f'ELF* | '!<arch>') echo binary ;;
        '#!'*sh*) echo shell ;;
        '#!'*python*) echo python ;;
        '#!'*ruby*) echo ruby ;;
        *) if grep -qI '' "$1"; then echo other; else echo binary; fi ;;
      esac
      ;;
  esac
}

# A shell finds a bad expansion only when it runs it, so the operators are compared instead.
expansions() { grep -aoE '\$\{[#!]?\w+:?[-+=?#%/]?' "$1" || true; }

# parses LANGUAGE FILE NATIVE-FILE
# shellcheck disable=SC2094 # The file is only read.
parses() {
  case $1 in
    shell) bash -O extglob -n && [[ $(expansions "$2") == "$(expansions "$3")" ]] ;;
    ruby) ruby -c ;;
    python) python3 -m ast ;;
    javascript) node --check --input-type=commonjs || node --check --input-type=module <"$2" ;;
    rust) rustfmt --edition 2021 ;;
    json) python3 -m json.tool ;;
    yaml) ruby -ryaml -e 'YAML.parse_stream(STDIN.read)' ;;
    xml) xmllint --noout --nonet - ;;
  esac <"$2" &>/dev/null
}

view=$VEILFS_BENCH_DIR/view
mkdir "$view"
declare -A parsed=()
spans=0 changed=0 broken=0 binaries=0
for dir in "$@"; do
  dir=$(realpath "$dir")
  (cd "$dir" && "$VEILFS" scan --json) >"$VEILFS_BENCH_DIR/scan"
  spans=$((spans + $(jq '[.findings[] | select(.verdict == "masked")] | length' "$VEILFS_BENCH_DIR/scan")))
  "$VEILFS" mount --background "$dir" "$view" >/dev/null
  while IFS= read -r path; do
    changed=$((changed + 1))
    kind=$(language "$dir/$path")
    if [[ $kind == binary ]]; then
      binaries=$((binaries + 1))
      echo "changed binary: $dir/$path"
    elif [[ $kind != other ]] && parses "$kind" "$dir/$path" "$dir/$path"; then
      parsed[$kind]=$((${parsed[$kind]:-0} + 1))
      parses "$kind" "$view/$path" "$dir/$path" || { broken=$((broken + 1)) && echo "broken $kind: $dir/$path"; }
    fi
  done < <(jq -r '[.findings[] | select(.verdict == "masked") | .path] | unique[]' "$VEILFS_BENCH_DIR/scan")
  "$VEILFS" unmount "$view" >/dev/null
done

echo "$# directories: $spans findings in $changed files, of which $binaries are binary"
for kind in "${!parsed[@]}"; do echo "$kind: ${parsed[$kind]} parse natively"; done | sort
echo "broken in the view: $broken"
((broken == 0))
