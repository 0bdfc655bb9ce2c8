#!/usr/bin/env bash
# What the broker adds to a request on a kept connection, to a download and to a streamed event. Each is measured beside a
# direct connection to the same server, over TLS. Needs go and openssl. VEILFS=path measures that program.
# shellcheck source=benches/common.sh
. "$(dirname "$0")/common.sh"

# Starts again with a home, an environment, processes and a network of its own.
if [[ -z ${WORK:-} || $$ != 1 ]]; then
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  mkdir "$work/home" "$work/project"
  go build -o "$work/project/bench" "$repo/benches/broker.go"
  apart --net env -i WORK="$work" HOME="$work/home" VEILFS="$VEILFS" PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin bash "$0"
  exit
fi
ip link set lo up
ip address add 192.0.2.10 dev lo
echo '192.0.2.10 api.stripe.com' >"$WORK/hosts"
mount --bind "$WORK/hosts" /etc/hosts
cd "$WORK/project"

key=sk_test_$(openssl rand -hex 16)
echo "STRIPE_KEY=$key" >.env
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout ../key.pem -out ../cert.pem -subj /CN=bench \
  -addext subjectAltName=DNS:api.stripe.com -addext basicConstraints=CA:FALSE 2>/dev/null
export SSL_CERT_FILE=$WORK/cert.pem VEILFS_LOG=error
exec 3< <(STRIPE_KEY=$key ./bench serve ../cert.pem ../key.pem)
read -r -u 3

printf '%-9s %-22s %10s %10s %12s\n' protocol measure direct brokered ''
for protocol in HTTP/1.1 HTTP/2.0; do
  direct=$(STRIPE_KEY=$key ./bench "$protocol")
  brokered=$("$VEILFS" run --use STRIPE_KEY -- ./bench "$protocol")
  paste <(echo "$direct") <(echo "$brokered") | awk -F '\t' -v protocol="$protocol" '{
    change = $1 ~ /MB/ ? sprintf("%.2f times", $4 / $2) : sprintf("%+.3f ms", $4 - $2)
    printf "%-9s %-22s %10s %10s %12s\n", protocol, $1, $2, $4, change
  }'
done
