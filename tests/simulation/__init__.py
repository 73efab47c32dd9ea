"""A whole cluster on a virtual clock. One seed decides its shape, its sweep and every fault.

Real: the supervisor's loop, executor, scheduler, search worker (with Optuna) and SQLite store;
the agent's request handling, claims, choice and custody of checkpoints (on real files) and clocks;
on `aws`, the steward, roster, census, succession and placement.

Modelled: SSH, the sessions' threads, processes and signals, the runner and the training program,
a node's attempt records, set-up and hooks, EC2 and the requests to it, and how a new master takes
office. Each step of a modelled process is atomic, and storage hangs but never lags.

From seed 300 on, every third sweep is a search, with some of early stopping, `max_parallel` and
two GPUs a trial.
"""
