# Learning rate by batch size, a few epochs each: fab run-grid-search
name: digits
command: >-
  python remote/examples/train_cnn.py
  --lr {{lr}} --batch-size {{batch_size}} --epochs {{epochs}} --output-dir {{checkpoint_dir}}
parameters:
  lr: [0.1, 0.03, 1e-3]
  batch_size: [16, 64, 256]
  epochs: 8
metric: {name: val_accuracy, goal: maximize}
