#!/usr/bin/env bash
# sbatch [Slurm's options] launch/slurm.sbatch [flags for train.py]
# Shortly before the time limit the ranks save a checkpoint, and the job goes back into the queue to resume from it.
#SBATCH --job-name=mpipar
#SBATCH --ntasks=8
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
[[ ${SLURM_JOB_ID:-} ]] || { echo "submit this script: sbatch $0 $*" >&2 && exit 2; }

signalled="" launcher=""
trap 'signalled=yes; [[ -z $launcher ]] || kill -USR1 "$launcher" || true' USR1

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

# The shell runs its trap only between commands, so the job runs in the background and `wait` is interrupted.
"${mpirun[@]}" -n "$SLURM_NTASKS" "$python" "$script" "$@" &
launcher=$!
while kill -0 "$launcher" 2>/dev/null; do
  wait "$launcher" || true
done
wait "$launcher"

if [[ $signalled ]]; then
  echo "Requeueing job $SLURM_JOB_ID, to resume from $checkpoint"
  scontrol requeue "$SLURM_JOB_ID"
fi
