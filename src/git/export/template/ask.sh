#!/bin/sh
# Asks veilfs for something, through a file beside this script, and prints the answer: ask TRIES WORD...
# It looks for the answer TRIES times, and exits with 1 if veilfs refuses or with 2 if there is no answer.
tries=$1 requests=${0%/*}/requests pause=0.01 looked=0
shift
request=$(mktemp "$requests/XXXXXXXX") || exit 2
printf '%s\n' "$@" end >>"$request"
until [ -e "$request.answer" ]; do
    looked=$((looked + 1))
    [ "$looked" -lt 50 ] || pause=0.1
    if [ "$looked" -gt "$tries" ] || [ ! -d "$requests" ]; then
        rm -f "$request"
        exit 2
    fi
    sleep "$pause"
done
status=0
while IFS= read -r line; do
    case $line in
        'out '*) printf '%s\n' "${line#out }" ;;
        'say '*) printf '%s\n' "${line#say }" >&2 ;;
        *) status=1 ;;
    esac
done <"$request.answer"
rm -f "$request.answer"
exit "$status"
