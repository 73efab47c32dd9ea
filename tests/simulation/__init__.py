"""A whole cluster on a virtual clock. One seed decides its shape, its sweep and every fault.

Real: the supervisor's loop, executor, scheduler, search worker (with Optuna) and SQLite store;
the agent's request handling, claims, choice and care of checkpoints (on real files) and clocks;
on a cloud, all of the master's decisions (fleet, budget, backup, failover) and `launch`'s fleet.

Modelled: SSH and the sessions' threads, processes and signals, the runner and the training program,
a node's attempt records, set-up and hooks, the cloud, and the master's I/O, which takes its time,
fails and hangs. Each step of a modelled process is atomic, and storage hangs but never lags.

A rented cluster ends by one of its master's own reasons: done, idle, budget or lifetime.

From seed 300 on, every third sweep is a search, with some of early stopping, `max_parallel` and
two GPUs a trial.
"""
