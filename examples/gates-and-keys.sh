#!/bin/sh
# Ranks of a plain shell script share results through keys, and meet at a gate.
#
# usage: forte run -n 4 examples/gates-and-keys.sh
set -eu

forte kv put "$FORTE_SEGMENT/square/$FORTE_RANK" $((FORTE_RANK * FORTE_RANK)) >/dev/null

# No rank gets past this line until all have reached it, so every key is then there.
forte gate wait squared

if [ "$FORTE_RANK" = 0 ]; then
    sum=0
    for rank in $(seq 0 $((FORTE_SIZE - 1))); do
        sum=$((sum + $(forte kv get "$FORTE_SEGMENT/square/$rank")))
    done
    echo "the squares of $FORTE_SIZE ranks add up to $sum"
fi
