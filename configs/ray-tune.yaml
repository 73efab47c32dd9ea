# Ray Tune on two nodes a trial. The nodes need `ray[tune]`, torch and scikit-learn.
#   fab run-grid-search --sweep configs/ray-tune.yaml --set training.config.lr=0.1,0.01
#   fab fetch --best
name: tune
nodes: 2
launcher: ray
command: python remote/examples/tune_digits.py --output-dir {{checkpoint_dir}} {{overrides}}
parameters:
  training.config.lr: [0.03, 0.003]
  training.epochs: 10
metric: {name: val_loss, goal: minimize}
checkpoints: checkpoint_*   # and not the pickles in which Tune keeps its own state
resume_args: --restore {{checkpoint}}
stop_signal: INT            # on TERM, Tune does not wind up
