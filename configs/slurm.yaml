# A Slurm site. Copy it beside your code as cluster.yaml, and put in your login node and paths.
name: hpc
provider: slurm
hosts: [me@login.example]             # no trial runs there
slurm:
  partition: gpu
  account: my-lab
  gpus: 1                             # or with a type: a100:2
  cpus: 8
  memory: 32G
  time: 4h                            # a longer trial goes on in another job, from its checkpoint
  options: [--qos=normal]             # any other long options of sbatch
  max_jobs: 20                        # submitted at once
shared: {path: /scratch/me}           # optional: for the trials' files, in place of your home
data: {../data: "node:/datasets"}
activate: source ~/venvs/train/bin/activate
