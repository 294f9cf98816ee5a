#!/usr/bin/env bash
#SBATCH --job-name=paceline
#SBATCH --ntasks=2
# One bench run from all of the job's tasks, merged into runs/slurm-JOB_ID. Submit it from a folder
# that the nodes share, with `paceline` on the PATH. The arguments go to `paceline bench`:
#   TURN_EVERY=45s sbatch --ntasks=4 bench.sbatch -c paceline.toml --rate 200 --duration 30s
set -euo pipefail

out=runs/slurm-$SLURM_JOB_ID
# Time for every task to start and warm up.
start=$(($(date +%s) + ${START_IN_SECONDS:-60}))

status=0
srun paceline bench "$@" --start-at "$start" --turn-every "${TURN_EVERY:?must be longer than a turn}" \
  --out "$out" >/dev/null || status=$?
paceline report "$out"
exit $status
