#!/bin/bash
# Check the allocation's nodes, and train on them only if they pass. No hostfile and no SSH are needed.
#
#     sbatch examples/check_and_train.sbatch --backend nccl --steps 200
#
# Submit it from the top of the checkout, with the environment that has clusterconsole and PyTorch active.
# The arguments go to train_ddp.py. Change the sizes here, or on sbatch's command line.

#SBATCH --job-name=train-ddp
#SBATCH --nodes=3
#SBATCH --gpus-per-node=8
#SBATCH --exclusive

set -eu
clusterconsole check --transport srun
# With exec, the SIGTERM of scancel or of the time limit reaches clusterconsole, which waits for the ranks to end.
exec clusterconsole launch --transport srun --name "$SLURM_JOB_NAME" examples/train_ddp.py "$@"
