# DistributedDataParallel on two nodes, with one process a GPU:
#   fab run-distributed --sweep configs/torchrun.yaml
name: digits-ddp
command: python remote/examples/train_ddp.py --epochs 10 --output-dir {{checkpoint_dir}}
nodes: 2
launcher: torchrun
resume_args: --resume {{checkpoint}}
keep_checkpoints: 2
stall_after: 10m
metric: {name: val_accuracy, goal: maximize}
