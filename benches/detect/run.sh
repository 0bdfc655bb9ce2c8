#!/usr/bin/env bash
# Measures detection on real packages and on hostile input. Needs npm, pip and cargo.
#
#   benches/detect/run.sh [--list] [EXAMPLES.jsonl…]
#
# --list prints every masked span instead of the speeds, to judge by eye.
# CORPUS names the directory in which the packages are kept.
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)
corpus=${CORPUS:-$root/target/detect-corpus}
mkdir -p "$corpus"

if [[ ! -d $corpus/npm/node_modules ]]; then
    npm install --silent --ignore-scripts --no-audit --no-fund --prefix "$corpus/npm" \
        typescript@5 eslint@9 webpack@5 express jsonwebtoken passport pg mysql2 mongoose ioredis stripe \
        @octokit/rest @aws-sdk/client-s3 axios react react-dom vite@6 jest@29 prettier nodemailer openai
fi
if [[ ! -d $corpus/pypi/site-packages ]]; then
    pip install --quiet --no-compile --target "$corpus/pypi/site-packages" \
        django flask requests boto3 sqlalchemy cryptography paramiko pydantic celery oauthlib pyjwt pygments \
        passlib google-auth kubernetes tornado
fi
if [[ ! -d $corpus/crates ]]; then
    cargo vendor --quiet --respect-source-config --manifest-path "$root/Cargo.toml" "$corpus/crates" > /dev/null
fi

bench() {
    cargo bench --quiet --manifest-path "$root/Cargo.toml" --bench detect -- "$@"
}
bench "$corpus/npm/node_modules" "$corpus/pypi/site-packages" "$corpus/crates" "$@"
bench
