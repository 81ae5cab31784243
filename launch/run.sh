#!/usr/bin/env bash
# Trains on this machine, on 8 ranks or on RANKS. Flags go to train.py.
set -euo pipefail
source "$(dirname "$0")/setup.sh" ""
[[ ${RANKS:=8} =~ ^[1-9][0-9]*$ ]] || fail "RANKS must be a whole number of at least 1, not $RANKS"
exec "${mpirun[@]}" -n "$RANKS" "$python" "$script" "$@"
