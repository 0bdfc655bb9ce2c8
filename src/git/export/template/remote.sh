#!/bin/sh
# Git's remote helper for the project's remotes. veilfs fetches and pushes outside the view, with the user's login.
remote=$1 in_batch=
ask() { sh "${0%/*}/ask" 36000 "$@" </dev/null; }

while read -r verb rest; do
    case $verb in
        capabilities) printf 'fetch\npush\noption\n\n' ;;
        option)
            case $rest in
                verbosity* | progress* | followtags* | force* | cas*) echo ok ;;
                *) echo unsupported ;;
            esac
            ;;
        list)
            if [ "$rest" = for-push ]; then ask list "$remote"; else ask fetch "$remote"; fi || exit 1
            echo
            ;;
        # The objects are here already, since veilfs brings them before it lists the refs.
        fetch) in_batch=1 ;;
        push)
            in_batch=1 source=${rest%%:*} ref=${rest#*:}
            if ask push "$remote" "$(git rev-parse -q --verify "${source#+}")" "$ref"; then
                printf 'ok %s\n' "$ref"
            else
                printf 'error %s see above\n' "$ref"
            fi
            ;;
        *)
            [ -n "$in_batch" ] || exit 0
            in_batch=
            echo
            ;;
    esac
done
