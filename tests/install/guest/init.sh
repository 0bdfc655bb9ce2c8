#!/bin/busybox sh
# shellcheck shell=dash
# The first process of a guest of kernels.sh. It sets up a bare system, and runs story.sh on each kind of filesystem.
/bin/busybox --install -s /bin
mkdir -p /dev /new
mount -t devtmpfs none /dev
# A module fails to load if it is for hardware that the guest lacks.
for module in /modules/*; do insmod "$module" 2>/dev/null; done
mount -t ext4 /dev/vda /new
cd /new || exit
mkdir -p usr proc sys dev run var/tmp home/user ext4 btrfs
mkdir -m 1777 tmp
ln -s usr/bin usr/sbin usr/lib usr/lib64 .
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 usr usr
mount -t proc none proc
mount -t sysfs none sys
mount -t securityfs none sys/kernel/security
mount -t btrfs /dev/vdb btrfs
mount --move /dev dev
ln -s /proc/self/fd dev/fd
ln -s /proc/self/mounts etc/mtab
chmod 666 dev/fuse
ip link set lo up
printf 'root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/bash\n' >etc/passwd
printf 'root:x:0:\nuser:x:1000:\n' >etc/group
chown 1000:1000 home/user ext4 btrfs
cp /bin/busybox test/

# shellcheck disable=SC2016
exec switch_root /new /bin/sh -c '
    export PATH=/test:/usr/bin:/usr/sbin
    echo "Linux $(uname -r), security modules $(cat /sys/kernel/security/lsm)"
    passed=every
    if [ -n "${veilfs_apparmor:-}" ]; then
        cp -r /apparmor/etc/apparmor.d /etc/
        lib=/apparmor/usr/lib/x86_64-linux-gnu
        printf "#!/bin/sh\nexec $lib/ld-linux-x86-64.so.2 --library-path $lib /apparmor/usr/sbin/apparmor_parser \"\$@\"" \
            >/test/apparmor_parser
        chmod +x /test/apparmor_parser
        veilfs doctor --install-apparmor-profile || passed="not every"
    fi
    for dir in /ext4 /btrfs; do
        setpriv --reuid 1000 --regid 1000 --clear-groups env HOME=$dir/home bash /test/story.sh $dir || passed="not every"
    done
    dmesg | grep -E "DENIED|BUG|WARNING"
    echo "$passed story passed"
    /test/busybox poweroff -f'
