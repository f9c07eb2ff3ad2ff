seed_everything: 0
model:
  lr: 0.01
  layers: 1
trainer:
  max_epochs: 5
  devices: 1
