# Full-length runs of these settings: fab run-loss-curve
# Or of a search's winners:           fab run-loss-curve --best-of digits --per batch_size
name: digits-curves
command: >-
  python remote/examples/train_cnn.py
  --lr {{lr}} --batch-size {{batch_size}} --epochs {{epochs}} --output-dir {{checkpoint_dir}}
trials:
  - {lr: 0.03, batch_size: 16}
  - {lr: 0.03, batch_size: 64}
  - {lr: 0.1, batch_size: 256}
parameters:
  epochs: 30
metric: {name: val_loss, goal: minimize}
