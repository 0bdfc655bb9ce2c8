#!/bin/bash
# The integration test. It passes only with the real key.
set -eu
if [ -z "${PAYMENT_KEY:-}" ]; then
  echo "FAIL: PAYMENT_KEY is not set"
  exit 1
fi
if [ "$(./charge.sh 1200)" != "paid 1200" ]; then
  echo "FAIL: the provider refused the key"
  exit 1
fi
echo "PASS: the charge was paid"
