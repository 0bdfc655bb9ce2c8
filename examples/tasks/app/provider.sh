#!/bin/bash
# Stands in for a payment provider, which knows the hash of the one valid key.
set -eu
read -r key amount
if [ "$(printf %s "$key" | sha256sum)" = "$(cat provider.sum)" ]; then
  echo "paid $amount"
else
  echo "invalid key"
fi
