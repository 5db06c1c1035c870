#!/bin/bash
# A sweep as a Slurm job array, which survives pre-emption and the time limit, and then its merge.
#
#     bash configs/slurm.sh configs/mnist.toml runs/mnist 8
#
# A requeued job goes on from its checkpoint. Add your own partition, time and GPUs to the array;
# the merge needs no GPU. To see how far it has come: jreg status runs/mnist
set -euo pipefail
config=$1 out=$2 shards=$3

# Slurm requeues a pre-empted job, but not one that reaches its time limit. So it is asked for
# SIGUSR1 two minutes earlier, and the job then saves its checkpoint and requeues itself.
array=$(sbatch --parsable --job-name=jreg --array="0-$((shards - 1))" --requeue --open-mode=append \
    --cpus-per-task=4 --signal=B:USR1@120 <<JOB
#!/bin/bash
trap 'near_limit=1; kill -TERM \$pid' USR1
trap 'kill -TERM \$pid' TERM
jreg run $(printf %q "$config") --out $(printf %q "$out") --shard "\$SLURM_ARRAY_TASK_ID/$shards" &
pid=\$!
while kill -0 \$pid 2>/dev/null; do wait \$pid; done  # a trapped signal ends a wait early
wait \$pid
status=\$?
if [[ \$status != 0 && -n \${near_limit:-} ]]; then
    scontrol requeue "\${SLURM_ARRAY_JOB_ID}_\$SLURM_ARRAY_TASK_ID"
fi
exit \$status
JOB
)
sbatch --job-name=jreg-merge --dependency="afterok:${array%%;*}" \
    --wrap="exec jreg merge $(printf %q "$out")"
