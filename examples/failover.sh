#!/bin/sh
# Kills a cluster's leader under a running job, and shows that the job does not notice.
#
# usage: examples/failover.sh    (with `forte` on PATH, or FORTE=target/release/forte)
set -eu
forte=${FORTE:-forte}
FORTE_CLUSTER=$(mktemp -d)
export FORTE_CLUSTER
trap '"$forte" cluster down; rm -rf "$FORTE_CLUSTER"' EXIT
trap 'exit 130' INT TERM

echo "== Three servers and two nodes, on loopback"
"$forte" cluster up "$FORTE_CLUSTER" --nodes 2 --slots 1
"$forte" cluster status

echo
echo "== A job of two ranks that count to six"
# shellcheck disable=SC2016 # each rank expands these
"$forte" run -n 2 sh -c '
    for step in 1 2 3 4 5 6; do
        echo "rank $FORTE_RANK, pid $$ on $FORTE_NODE: step $step"
        sleep 0.5
    done' &
client=$!

sleep 1.2
leader=$("$forte" cluster status | awk '$2 == "leader" { print $NF }')
echo "== kill -9 $leader, the leader"
kill -9 "$leader"

wait "$client"
echo
echo "== The job ended with status 0, under another leader"
"$forte" jobs
"$forte" cluster status
