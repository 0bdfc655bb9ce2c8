#!/bin/sh
test -z "$(git for-each-ref --count=1 refs/replace/)" && exit
echo 'veilfs: commits here lack protected files and values. They land in the project, and the user pushes from there.' >&2
exit 1
