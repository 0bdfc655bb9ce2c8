#!/bin/bash
# The app: charges an amount in cents. Like many real ones, it logs more than it should.
set -eu
echo "debug: charging $1 with key $PAYMENT_KEY" >&2
echo "$PAYMENT_KEY $1" | ./provider.sh
