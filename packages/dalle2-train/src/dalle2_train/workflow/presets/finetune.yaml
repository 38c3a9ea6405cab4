# The default with --from. The models are that run's; the steps are gentle enough for any of them.
minutes: 10
prior:
  train: {share: 1, max_epochs: 100, batch_size: 64, lr: 1.0e-4}
decoder:
  train:
    - {share: 6, batch_size: 16, lr: 1.0e-4}
