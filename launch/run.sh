#!/usr/bin/env bash
# Trains on this machine, on 8 ranks or on RANKS. Flags go to train.py.
set -euo pipefail
source "$(dirname "$0")/setup.sh" ""
exec mpirun -n "${RANKS:-8}" python "$root/train.py" "$@"
