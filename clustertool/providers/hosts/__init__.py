"""What `local`, `ssh` and `slurm` share: machines that the user already has."""
