#!/usr/bin/env bash
# Runs all tests in one process, then those marked `mpi` on 2, 3 and 8 ranks. Arguments go to pytest.
# With --quick first, runs only the tests marked `quick`: in one process, then on 3 ranks.
set -euo pipefail
source "$(dirname "$0")/setup.sh" test,hub
cd "$root"

without_banner() { sed '/= MPI Information =/,/^mpi4py config:/d'; }

tier=() on_ranks=mpi worlds=(2 3 8)
if [[ ${1:-} == --quick ]]; then
  tier=(-m quick) on_ranks="mpi and quick" worlds=(3)
  shift
fi

echo "== one process"
side_by_side=(-n 3 --dist loadfile --no-loadscope-reorder) # many tests mostly wait for a job that they started
timeout 1500 "$python" -m pytest -q --with-mpi "${side_by_side[@]}" ${tier[@]+"${tier[@]}"} "$@" | without_banner

# Only rank 0 reports. A failure on any rank is printed to stderr, and ends the job.
pytest=("$python" -m pytest -q --no-summary --only-mpi -m "$on_ranks" -p no:cacheprovider "$@")
none_selected=5
for ranks in "${worlds[@]}"; do
  echo "== $ranks ranks"
  timeout 900 "${mpirun[@]}" -n 1 "${pytest[@]}" : -n $((ranks - 1)) sh -c 'exec "$@" >/dev/null' sh "${pytest[@]}" |
    without_banner || (($? == none_selected && $# > 0))
done
