#!/usr/bin/env bash
# Runs the tests in one process, then on several ranks. --quick or --all, if first, chooses fewer or more of them, as
# docs/testing.md says. Other arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh" test,hub
cd "$root"

without_banner() { sed '/= MPI Information =/,/^mpi4py config:/d'; }

# 3 ranks cut unevenly, and 8 make meshes whose axes have 2 ranks, so 2 ranks have little else to find.
# Each world has its ranks, the hosts that MPICH takes them to be on, its collectives, and its tests.
case ${1:-} in
  --quick) alone=quick worlds=("3 1 auto mpi and quick") && shift ;;
  --all) alone="" worlds=("2 1 auto mpi and quick" "3 1 mpi mpi" "8 2 auto mpi") && shift ;;
  *)
    alone="(quick or not mpi) and not slow"
    worlds=("3 1 mpi mpi and not slow" "8 2 auto mpi and (quick or meshes) and not slow")
    ;;
esac
none_selected=5

echo "== one process"
side_by_side=(-n 3 --dist loadfile --no-loadscope-reorder) # many tests mostly wait for a job that they started
timeout 1500 "$python" -m pytest -q --with-mpi "${side_by_side[@]}" -m "$alone" "$@" |
  without_banner || (($? == none_selected && $# > 0))

# Only rank 0 reports. A failure on any rank is printed to stderr, and ends the job.
for world in "${worlds[@]}"; do
  read -r ranks hosts collectives marks <<<"$world"
  pytest=("$python" -m pytest -q --no-summary --only-mpi -m "$marks" -p no:cacheprovider "$@")
  ((ranks == 3)) || pytest+=(--ignore tests/pytorch) # every rank takes seconds to import PyTorch
  echo "== $ranks ranks, $hosts hosts, $collectives collectives"
  export MPIR_CVAR_NUM_CLIQUES=$hosts MPIPAR_COLLECTIVES=$collectives
  timeout 900 "${mpirun[@]}" -n 1 "${pytest[@]}" : -n $((ranks - 1)) sh -c 'exec "$@" >/dev/null' sh "${pytest[@]}" |
    without_banner || (($? == none_selected && $# > 0))
done
