# The default with --from. The models are the base's. These rates are for 100 million parameters; a smaller
# model gets more, up to ten times as much at one million.
minutes: 10
prior:
  train: {share: 1, max_epochs: 100, batch_size: 64, lr: 1.0e-4}
decoder:
  # As many of the base's images join each batch.
  train:
    - {share: 6, batch_size: 8, lr: 1.0e-4}
