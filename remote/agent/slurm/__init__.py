"""Attempts as Slurm jobs: on the login node, and inside a job."""
