#!/usr/bin/env bash
# sbatch [Slurm's options] launch/slurm.sbatch [flags for train.py]
# Shortly before the time limit the ranks save a checkpoint, and the job goes back into the queue to resume from it.
#SBATCH --job-name=mpipar
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
[[ ${SLURM_JOB_ID:-} ]] || { echo "submit this script: sbatch $0 $*" >&2 && exit 2; }

signalled=""
trap 'signalled=yes' USR1

# Slurm runs a copy of this script, but remembers where the original is.
submitted=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')
source "$(dirname "${submitted%%.sbatch*}")/setup.sh" ""

checkpoint=checkpoint-$SLURM_JOB_ID.safetensors previous=""
for flag in "$@"; do
  [[ $previous != --checkpoint && $flag != --checkpoint=* ]] || checkpoint=${flag#--checkpoint=}
  previous=$flag
done
set -- "$@" --checkpoint "$checkpoint"
if [[ ${SLURM_RESTART_COUNT:-0} -gt 0 && -e $checkpoint ]]; then
  set -- "$@" --resume
fi

# A default in an #SBATCH line would override --ntasks-per-node. Slurm lists the nodes' tasks as in 4(x2),3.
ranks=${SLURM_NTASKS:-$(($(sed 's/(x/*(/g; s/,/+/g' <<<"$SLURM_TASKS_PER_NODE")))}
if [[ -z ${!SLURM_NTASKS*} ]] && ((ranks < 8)); then
  echo "No number of tasks was given, so 8 ranks share the CPUs of $ranks; ask for theirs with sbatch --ntasks=8" >&2
  ranks=8
fi

# SIGUSR1 would kill a rank that is still starting, or be swallowed by MPI's own handler. So ranks ignore it at first,
# it is passed on only when a rank of this node has a handler, and mp.io.StopSignal finds an earlier one in a file.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
rank='trap "" USR1; [ ! -d "$0" ] || echo $$ >"$0/pid"; export MPIPAR_SIGUSR1_FILE="$0/signal"; exec "$@"'
has_handler() {
  local caught
  caught=$({ sed -n 's/^SigCgt:\s*//p' "/proc/$(<"$scratch/pid")/status"; } 2>/dev/null) || return 1
  ((16#${caught:-0} >> ($(kill -l USR1) - 1) & 1))
}

# The shell runs its trap only between commands, so the job runs in the background.
"${mpirun[@]}" -n "$ranks" sh -c "$rank" "$scratch" "$python" "$script" "$@" &
launcher=$!
is_running() { kill -0 "$launcher" 2>/dev/null; }
while is_running && [[ -z $signalled ]]; do sleep 0.5 || true; done
touch "$scratch/signal"
while is_running && ! { [[ -s $scratch/pid ]] && has_handler; }; do sleep 0.1 || true; done
[[ ! -e $scratch/signal ]] || kill -USR1 "$launcher" 2>/dev/null || true
while is_running; do
  wait "$launcher" || true
done
wait "$launcher"

if [[ $signalled ]]; then
  echo "Requeueing job $SLURM_JOB_ID, to resume from $checkpoint"
  scontrol requeue "$SLURM_JOB_ID"
fi
