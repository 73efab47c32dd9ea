# A grid whose every trial takes two nodes. With no launcher, the command runs once on each,
# with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set, and {{hostfile}} for MPI or DeepSpeed.
name: digits-gang
command: python remote/examples/train_ddp.py --epochs 5 --lr {{lr}}
nodes: 2
parameters:
  lr: [0.1, 0.03]
resume_args: --resume {{checkpoint}}
metric: {name: val_accuracy, goal: maximize}
