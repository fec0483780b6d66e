#!/bin/sh
# Finds or installs Forte on a host, and becomes its outpost. It arrives on standard input, followed
# by a call of `main`, and then answers each order there with one report.

report() { printf '\nforte-report:%s\n' "$*"; }

decline() {
    report "cannot $(printf %s "$*" | tr '\n' ' ')"
    exit 1
}

is_wanted() { [ "$("$1" --version 2>&1 </dev/null)" = "$version" ]; }

# Spares a lone shell a second start of the binary, which here checks its version and reports for
# itself. These statuses mean that it is another version, could not be loaded, or is for
# another CPU.
serves() {
    "$1" "$outpost" "$version"
    status=$?
    case $status in 1 | 2 | 126 | 127 | 132) return 1 ;; *) exit $status ;; esac
}

# Another user could have put anything at a path such as /tmp/forte.
# shellcheck disable=SC3067 # every sh on Linux has -O
is_ours() { [ -O "$1" ] && [ ! -h "$1" ]; }

# Calls a function with each place for the cache, until it succeeds.
in_cache() {
    "$1" "${XDG_CACHE_HOME:-${HOME:-/dev/null}/.cache}/forte" ||
        "$1" "${TMPDIR:-/tmp}/forte-cache-$(id -u)"
}

look_in() { is_ours "$1" && [ -x "$1/$hash/forte" ] && forte=$1/$hash/forte; }

# A file system that is mounted noexec fails the test for -x.
draft_in() {
    (umask 077 && mkdir -p "$1") && is_ours "$1" && (umask 077 && mkdir -p "$1/$hash") &&
        draft=$(mktemp "$1/$hash/draft.XXXXXX") || return
    chmod 700 "$draft" && [ -x "$draft" ] && return
    rm -f "$draft"
    return 1
}

install() {
    host=$(uname -n)
    in_cache draft_in ||
        decline "$host has nowhere to keep Forte: its home and temporary directories do not" \
            "allow writing or executing; install Forte on its PATH"
    trap 'rm -f "$draft"; rmdir "${draft%/*}" 2>/dev/null' EXIT
    trap 'exit 1' HUP PIPE TERM
    why=$(head -c "$size" 2>&1 >"$draft") || decline "$host cannot store Forte in $draft: $why"
    why=$(sha256sum 2>&1 <"$draft") || decline "$host cannot verify its copy of Forte: $why"
    [ "${why%% *}" = "$hash" ] || decline "$host received a damaged copy of Forte"
    is_wanted "$draft" ||
        decline "$host ($(uname -sm)) cannot run this build of Forte, which is for $platform;" \
            "install $version on its PATH. It says: $("$draft" --version 2>&1 </dev/null)"
    forte=${draft%/*}/forte
    mv -f "$draft" "$forte" || decline "$host cannot create $forte"
    trap - EXIT HUP PIPE TERM
}

main() {
    version=$1 platform=$2 forte=$3 outpost=$4 shells=$5
    # A login is sent no variables, so all that it has are the host's own.
    export FORTE_SENT_VARIABLES="${FORTE_SENT_VARIABLES-}"
    { is_ours "$forte" && if [ "$shells" = 1 ]; then serves "$forte"; else is_wanted "$forte"; fi; } ||
        { forte=$(command -v forte) && is_wanted "$forte"; } || forte=
    while
        if [ -n "$forte" ]; then report ready; else report lacking; fi
        read -r order hash size
    do
        # Under Slurm every node hears every order, also those that only others need.
        case $order:$forte in
            look:) in_cache look_in ;;
            take:) install ;;
            take:*) head -c "$size" >/dev/null ;;
            run:*) exec "$forte" "$outpost" ;;
        esac
    done
}
