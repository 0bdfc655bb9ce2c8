#!/bin/sh
# The transfer agent of Git LFS. veilfs brings a file's content from outside the view, and uploads it when it pushes.
while IFS= read -r line; do
    hash=${line#*'"oid":"'}
    hash=${hash%%'"'*}
    case $line in
        *'"event":"init"'*) echo '{}' ;;
        *'"event":"upload"'*) printf '{"event":"complete","oid":"%s"}\n' "$hash" ;;
        *'"event":"download"'*)
            if why=$(sh "${0%/*}/ask" 36000 lfs "$hash" </dev/null 2>&1); then
                printf '{"event":"complete","oid":"%s","path":"%s"}\n' "$hash" "${0%/*}/requests/$hash.content"
            else
                why=$(printf %s "$why" | tr '\n"\134' '   ')
                printf '{"event":"complete","oid":"%s","error":{"code":1,"message":"%s"}}\n' "$hash" "$why"
            fi
            ;;
        *) exit 0 ;;
    esac
done
