#!/usr/bin/env bash
# Boots Debian's kernels under qemu, with software emulation and no network, and uses veilfs there as an ordinary user.
#
#   tests/install/kernels.sh [MACHINE...]      the default is all of those in `machines` below
#
# It needs an x86-64 Debian 12, whose /usr the guests borrow. VEILFS=path tests that program and builds nothing.
# KERNELS=dir is where the kernels are downloaded to, and where other unpacked kernel packages can be put as VERSION/.
# APPARMOR=dir names an unpacked AppArmor 4 package with its libraries, for the machine that enforces the profile.
set -euo pipefail
repo=$(realpath "$(dirname "$0")/../..")
target=${CARGO_TARGET_DIR:-$repo/target}
kernels=${KERNELS:-$target/tmp/kernels}

# Each has a kernel, and boot parameters.
declare -A machines=(
    [6.1]='6.1'
    [6.1-no-landlock]='6.1 lsm=yama sysctl.kernel.yama.ptrace_scope=1'
    [6.12]='6.12 sysctl.kernel.yama.ptrace_scope=2'
    [6.12-no-landlock]='6.12 lsm=yama sysctl.kernel.yama.ptrace_scope=2'
)
[[ -z ${APPARMOR:-} ]] || machines[6.12-apparmor]='6.12 veilfs_apparmor=1'
(($#)) || set -- "${!machines[@]}"

"$repo/.ci/need.sh" qemu-system-x86_64=qemu-system-x86 /bin/busybox=busybox-static cpio=cpio mkfs.btrfs=btrfs-progs \
    mkfs.ext4=e2fsprogs modprobe=kmod /usr/bin/fusermount3=fuse3 /usr/bin/git=git /usr/bin/perl=perl
PATH=$PATH:/usr/sbin:/sbin
if [[ -z ${VEILFS:-} ]]; then
    cargo build --locked --manifest-path "$repo/Cargo.toml"
    VEILFS=$target/debug/veilfs
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Unpacks the newest package of kernel $1, unless it is there already.
fetch_kernel() {
    local dir=$kernels/$1 package
    [[ -d $dir ]] && return
    package=$(apt-cache pkgnames "linux-image-$1." | grep -E '[0-9]-amd64-unsigned$' | sort -V | tail -1)
    mkdir -p "$kernels"
    (cd "$work" && apt-get download -qq "$package" && dpkg-deb --extract "$package"_*.deb "$dir.part")
    mv "$dir.part" "$dir"
}

# Makes the initial filesystem for kernel $1, with its modules in the order in which they must be loaded.
make_initramfs() {
    local dir=$kernels/$1 root=$work/initramfs-$1 release number=100 module
    [[ -d $root ]] && return
    [[ -e $dir/lib ]] || ln -s usr/lib "$dir/lib"
    release=$(ls "$dir/lib/modules")
    [[ -e $dir/lib/modules/$release/modules.dep ]] || depmod -b "$dir" "$release"
    mkdir -p "$root"/{modules,bin}
    for module in $(modprobe -d "$dir" -S "$release" --show-depends --all crc32c_generic virtio_pci virtio_blk \
        9pnet_virtio 9p ext4 btrfs fuse overlay | awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
        xz --decompress --force --stdout "$module" >"$root/modules/$number.ko"
        number=$((number + 1))
    done
    cp /bin/busybox "$root/bin/"
    cp "$repo/tests/install/guest/init.sh" "$root/init"
    (cd "$root" && find . | cpio --quiet -o -H newc) >"$root.cpio"
}

mkdir -p "$work"/root/{etc,test,apparmor}
cp "$VEILFS" "$work/root/test/veilfs"
cp "$repo/tests/install/guest/story.sh" "$work/root/test/"
cp -r /etc/ld.so.cache /etc/alternatives "$work/root/etc/"
[[ -z ${APPARMOR:-} ]] || cp -r "$APPARMOR/." "$work/root/apparmor/"
chmod -R go=rX "$work/root"

failed=()
for name in "$@"; do
    read -r kernel parameters <<<"${machines[$name]:?is not a machine of this script}"
    fetch_kernel "$kernel"
    make_initramfs "$kernel"
    rm -f "$work"/*.img
    truncate -s 1G "$work"/{ext4,btrfs}.img
    mkfs.ext4 -q -d "$work/root" "$work/ext4.img"
    mkfs.btrfs -q "$work/btrfs.img" >/dev/null
    echo "== $name"
    timeout 1800 nice -n 15 qemu-system-x86_64 -accel tcg -cpu max -m 2G -nic none -display none -no-reboot \
        -serial stdio -monitor none -kernel "$kernels/$kernel"/boot/vmlinuz-* -initrd "$work/initramfs-$kernel.cpio" \
        -append "console=ttyS0 loglevel=1 no_timer_check panic=-1 mitigations=off $parameters" \
        -drive "file=$work/ext4.img,format=raw,if=virtio,cache=unsafe" \
        -drive "file=$work/btrfs.img,format=raw,if=virtio,cache=unsafe" \
        -virtfs local,path=/usr,mount_tag=usr,security_model=none,readonly=on,multidevs=remap </dev/null |
        tee "$work/console" || true
    grep -q '^every story passed' "$work/console" || failed+=("$name")
done
((${#failed[@]} == 0)) || { echo "failed: ${failed[*]}" >&2 && exit 1; }
echo "passed: $*"
