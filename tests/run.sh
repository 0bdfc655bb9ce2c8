#!/usr/bin/env bash
# Installs what the tests need and runs them. Arguments go to `cargo test`.
# As root it also runs those that switch users or use outside suites; otherwise they are listed as ignored.
set -euo pipefail
cd "$(dirname "$0")/.."

.ci/need.sh cc=build-essential /usr/bin/fusermount3=fuse3 /usr/bin/git=git ip=iproute2 unshare=util-linux \
    script=bsdutils /usr/bin/rg=ripgrep /usr/bin/vim=vim /usr/bin/sqlite3=sqlite3 /usr/bin/python3=python3 \
    inotifywait=inotify-tools setfattr=attr /usr/bin/curl=curl /usr/bin/perl=perl /usr/bin/pass=pass /usr/bin/gpg=gnupg \
    make=make bindfs=bindfs zip=zip /usr/bin/pzstd=zstd /usr/bin/xz=xz-utils /usr/bin/bzip2=bzip2 \
    /usr/bin/git-lfs=git-lfs /usr/bin/git-crypt=git-crypt /usr/bin/pre-commit=pre-commit /usr/bin/ssh=openssh-client \
    /etc/ssl/certs/ca-certificates.crt=ca-certificates /usr/lib/python3/dist-packages/pygit2=python3-pygit2 \
    /usr/lib/python3/dist-packages/dulwich=python3-dulwich /usr/lib/python3/dist-packages/setuptools_scm=python3-setuptools-scm \
    /usr/share/java/org.eclipse.jgit.jar=libjgit-java /usr/bin/javac=default-jdk-headless

.ci/need.sh --unpack "${CARGO_TARGET_DIR:-$PWD/target}/tmp/servers" /usr/sbin/sshd=openssh-server \
    '/usr/lib/postgresql/*/bin/initdb=?name(^postgresql-[0-9]+$)'

# The clients with which the broker is tested.
python=/usr/lib/python3/dist-packages
.ci/need.sh /usr/bin/node=nodejs /usr/bin/npm=npm /usr/bin/gh=gh /usr/bin/go=golang-go /usr/bin/psql=postgresql-client \
    $python/requests=python3-requests $python/httpx=python3-httpx $python/h2=python3-h2 $python/aiohttp=python3-aiohttp \
    $python/psycopg=python3-psycopg
sdks=${CARGO_TARGET_DIR:-$PWD/target}/tmp/sdks
[[ -d $sdks/node_modules/stripe ]] || npm install --silent --prefix "$sdks" \
    stripe@18.5.0 openai@5.23.2 @anthropic-ai/sdk@0.65.0 pg@8.16.3 @grpc/grpc-js@1.14.0

everything=()
if ((EUID == 0)) || [[ -n ${VEILFS_TEST_SUDO:-} ]]; then
    .ci/need.sh /usr/include/sys/acl.h=libacl1-dev dpkg-shlibdeps=dpkg-dev
    tools=${CARGO_TARGET_DIR:-$PWD/target}/tmp/tools
    [[ -x $tools/bin/pjdfstest && -x $tools/bin/fsx ]] || cargo install --quiet --force --root "$tools" pjdfstest@0.2.2 fsx@0.3.2
    [[ -x $tools/bin/pnpm ]] || npm install --silent --global --prefix "$tools" pnpm@9
    [[ -x $tools/bin/tsc && -x $tools/bin/vite ]] || npm install --silent --global --prefix "$tools" typescript@5 vite@6
    ((EUID == 0)) || set -- --config 'target."cfg(all())".runner="sudo --preserve-env"' "$@"
    everything=(-- --include-ignored)
fi

cargo test --locked --no-fail-fast "$@" "${everything[@]}"
