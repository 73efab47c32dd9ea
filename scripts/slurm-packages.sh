#!/bin/sh
# What the Slurm tests need.
exec "$(dirname "$0")/unpack-packages.sh" slurm \
    'slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge'
