#!/usr/bin/env bash
# Builds a Debian package and prints its path. Needs dpkg-dev.
#
#   packaging/deb.sh [OUTPUT_DIR]     the default is target/debian
#
# VEILFS=path packages that program and builds nothing. DEBFULLNAME and DEBEMAIL name the maintainer.
set -euo pipefail
umask 022
repo=$(realpath "$(dirname "$0")/..")
out=$(realpath -m "${1:-$repo/target/debian}")
if [[ -z ${VEILFS:-} ]]; then
  cargo build --release --locked --manifest-path "$repo/Cargo.toml"
  VEILFS=${CARGO_TARGET_DIR:-$repo/target}/release/veilfs
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/debian/veilfs share=$work/debian/veilfs/usr/share
install -D --strip "$VEILFS" "$root/usr/bin/veilfs"
veilfs=$root/usr/bin/veilfs
version=$("$veilfs" --version | cut -d ' ' -f 2)
maintainer="${DEBFULLNAME:-veilfs developers} <${DEBEMAIL:-veilfs@example.invalid}>"
architecture=$(dpkg --print-architecture)
export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(date +%s)}

put() { install -D -m 644 /dev/stdin "$share/$1"; }
"$veilfs" completions bash | put bash-completion/completions/veilfs
"$veilfs" completions zsh | put zsh/vendor-completions/_veilfs
"$veilfs" completions fish | put fish/vendor_completions.d/veilfs.fish
"$veilfs" man "$share/man/man1"
put veilfs/apparmor-profile <"$repo/packaging/apparmor/veilfs"
put doc/veilfs/copyright <"$repo/LICENSE"
put doc/veilfs/README.md <"$repo/README.md"
cp -r --no-preserve=mode "$repo/docs" "$share/doc/veilfs/"
cp -r "$repo/examples" "$share/doc/veilfs/"
chmod -R go=rX "$share/doc"
printf 'veilfs (%s) unstable; urgency=medium\n\n  * Version %s.\n\n -- %s  %s\n' \
  "$version" "$version" "$maintainer" "$(date -R -d "@$SOURCE_DATE_EPOCH")" | put doc/veilfs/changelog
gzip -9n "$share"/man/man1/* "$share/doc/veilfs/changelog"

# dpkg's tools work from a source tree's debian/ directory.
cd "$work"
sed "2i Maintainer: $maintainer" "$repo/packaging/debian/control" >debian/control
gzip -dc "$share/doc/veilfs/changelog.gz" >debian/changelog
install -D -t "$root/DEBIAN" "$repo"/packaging/debian/{postinst,prerm}
dpkg-shlibdeps "$veilfs"
dpkg-gencontrol -P"$root"
(cd "$root" && find usr -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)

mkdir -p "$out"
package=$out/veilfs_${version}_$architecture.deb
dpkg-deb --root-owner-group --build "$root" "$package" >&2
echo "$package"
