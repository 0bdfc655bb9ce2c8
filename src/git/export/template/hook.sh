#!/bin/sh
# veilfs wrote this hook. It runs the user's hook of the same name, and says so if a commit is held.
name=${0##*/} git_dir=${0%/*}/.. status=0
hooks=$git_dir/user-hooks

if [ "$name" = pre-push ] && [ "$(git config "remote.$1.vcs")" != veilfs ]; then
    if [ -n "$(git for-each-ref --count=1 refs/replace/)" ]; then
        echo 'veilfs: commits here lack protected files and values, so they go only to a remote of the project.' >&2
        exit 1
    fi
fi
if [ -x "$hooks/$name" ]; then
    "$hooks/$name" "$@" || status=$?
fi
case "$name $1" in
    post-commit* | post-merge*) [ -d "$git_dir/rebase-merge" ] || sh "$git_dir/veilfs/ask" 75 held ;;
    'post-rewrite rebase') sh "$git_dir/veilfs/ask" 75 held ;;
esac
exit "$status"
