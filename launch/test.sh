#!/usr/bin/env bash
# Runs all tests in one process, then those marked `mpi` on 2, 3 and 8 ranks. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh" test,hub
cd "$root"
timeout 800 python -m pytest -q --with-mpi "$@"
for ranks in 2 3 8; do
  echo "== $ranks ranks"
  timeout 400 mpirun -n "$ranks" python -m pytest -q --only-mpi -m mpi -p no:cacheprovider "$@"
done
