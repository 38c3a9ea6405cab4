# The default of `dalle2-train distill`. The models are the teacher's. The rate is for 100 million parameters;
# a smaller model gets more, as in finetune.
minutes: 5
distill: {}
prior: {train: {lr: 0}}
decoder:
  # Each sample of a batch is an example for every step of the student.
  train:
    - {share: 8, batch_size: 8, optimizer: muon, lr: 1.0e-4, decay_share: 0.9}
    - {share: 3, batch_size: 8, optimizer: muon, lr: 1.0e-4, decay_share: 0.9}
# Each of these samples takes the teacher's whole way from noise to an image.
evaluation: {validation_samples: 16}
