#!/bin/sh
# Runs a rank in an xterm, and exits with the rank's status, which xterm itself would discard.
# usage: sh -c THIS forte-window XTERM TITLE HOLD PROGRAM [ARGS]

xterm=$1 title=$2 hold=$3
shift 3

# The traps keep this shell alive when the window is closed or interrupted. The first line that it
# writes stands if it is killed before the second.
# shellcheck disable=SC2016 # for the shell in the window
inside='trap : HUP INT QUIT; echo 137 >&9; "$@" 9>&-; echo $? >&9'

exec 8>&1
statuses=$("$xterm" -T "$title" ${hold:+"$hold"} -e /bin/sh -c "$inside" forte-window "$@" 9>&1 >&8 8>&-)
status=$?
for status in $statuses; do :; done
exit "$status"
