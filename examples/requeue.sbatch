#!/bin/bash
# Runs a script that has DDPCallback and ResumeCallback, in as many time slots as it needs:
#   sbatch --nodes 2 --ntasks-per-node 4 --gpus-per-node 4 --cpus-per-task 8 --time 4:00:00 requeue.sbatch train.py
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Some versions of srun do not inherit --cpus-per-task.
srun --kill-on-bad-exit ${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK} python "$@"
status=$?

# 143 means SIGTERM, on which ResumeCallback has written a checkpoint.
if [ $status -eq 143 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
