#!/usr/bin/env bash
# Runs all tests in one process, then those marked `mpi` on 2, 3 and 8 ranks. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh" test,hub
cd "$root"

without_banner() { sed '/= MPI Information =/,/^mpi4py config:/d'; }

echo "== one process"
timeout 1500 "$python" -m pytest -q --with-mpi "$@" | without_banner

# Only rank 0 reports. A failure on any rank is printed to stderr, and ends the job.
pytest=("$python" -m pytest -q --no-summary --only-mpi -m mpi -p no:cacheprovider "$@")
none_selected=5
for ranks in 2 3 8; do
  echo "== $ranks ranks"
  timeout 600 "${mpirun[@]}" -n 1 "${pytest[@]}" : -n $((ranks - 1)) sh -c 'exec "$@" >/dev/null' sh "${pytest[@]}" |
    without_banner || (($? == none_selected && $# > 0))
done
