#!/usr/bin/env bash
# What an ordinary user does in a guest of kernels.sh, in the empty directory $1.
# shellcheck disable=SC2016
set -uo pipefail
top=$1 failures=0
token=ghp_$(tr -dc A-Za-z0-9 </dev/urandom | head -c 36)

# check NAME EXPECTED SCRIPT: the script must succeed, print a line that matches EXPECTED, and not print the token.
check() {
    local said
    if said=$(timeout 600 bash -ec "$3" 2>&1) && grep -qE -- "$2" <<<"$said" && [[ $said != *"$token"* ]]; then
        echo "ok    $top: $1"
    else
        printf 'FAIL  %s: %s\n%s\n' "$top" "$1" "$said"
        failures=$((failures + 1))
    fi
}

mkdir -p "$HOME/.cargo/registry" "$top/safe"
# A subvolume has a device number of its own, which older kernels do not let fanotify watch.
if [[ $(stat -f -c %T "$top") == btrfs ]]; then btrfs -q subvolume create "$top/shop"; else mkdir "$top/shop"; fi
cd "$top/shop" || exit
echo "TOKEN=$token" >.env
printf 'token: %s\nport: 3000\n' "$token" >app.yml
echo cached >"$HOME/.cargo/registry/crate"
git config --global user.name Test && git config --global user.email test@example.com
git init -q -b main && git add app.yml && git commit -qm 'Open the shop'
printf '[commands]\nallow = ["^cat "]\n' >../commands.toml
printf '[network]\nallow = ["localhost:9"]\n' >../network.toml
cat >reach.pl <<'PERL'
use Socket;
socket(S, AF_UNIX, SOCK_STREAM, 0) && socketpair(D, E, AF_UNIX, SOCK_DGRAM, 0) or die $!;
print connect(S, pack_sockaddr_un("\0stream$ARGV[0]")) ? "open" : "shut", " ";
print send(D, "x", 0, pack_sockaddr_un("\0datagram$ARGV[0]")) ? "open" : "shut", "\n";
PERL
perl -MSocket -e 'socket(S, AF_UNIX, SOCK_STREAM, 0); bind(S, pack_sockaddr_un("\0stream$ARGV[0]")); listen(S, 9);
    socket(D, AF_UNIX, SOCK_DGRAM, 0); bind(D, pack_sockaddr_un("\0datagram$ARGV[0]")); sleep if !fork' "$top"
export top token

veilfs doctor | grep -v '^ok'
check doctor 'can mount a view and confine' 'veilfs doctor'
check mount 'port: 4000' 'veilfs mount --background . ../safe; trap "veilfs unmount $top/safe" EXIT
    (cd ../safe; cat .env; sed -i s/3000/4000/ app.yml; cat app.yml); grep -q $token app.yml
    echo later >new.txt; until grep -q later ../safe/new.txt; do sleep 1; done'
check run 'Change the port' 'veilfs run -- sh -ec "cat .env app.yml; git commit -qam \"Change the port\"; veilfs explain .env"
    git log --oneline; git show HEAD:app.yml | grep -q $token'
check 'abstract sockets' '^open open shut shut$' 'echo $(perl reach.pl $top; veilfs run -q -- perl reach.pl $top)'
check 'redirected files' '^input$' 'echo input >../in; echo $token >../out
    veilfs run -q -- sh -c "perl -e \"truncate(q(/dev/stdin), 0)\"; echo x >/dev/stdin; timeout 3 cat /dev/fd/5 5>&1 >&2; true" <../in >>../out
    cat ../in'
check caches '^cached$' 'veilfs run -q -- sh -ec "cd ~/.cargo/registry; cat crate; echo own >crate"; grep -q cached ~/.cargo/registry/crate'
check 'list of commands' 'refused .id' 'veilfs run --policy ../commands.toml -- sh -c "cat app.yml && ! id"'
check 'list of hosts' 'port: 4000' 'veilfs run --policy ../network.toml -- cat app.yml'
check verify . 'veilfs verify'
if [[ -n ${veilfs_apparmor:-} ]]; then
    check 'no user namespace for children' 'Permission denied' 'unshare -U true; veilfs run -- sh -c "! unshare -U true"'
fi
((failures == 0))
