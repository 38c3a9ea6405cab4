# As adapt, where a run from nothing would get small or base. There is time for the base itself to learn the embedding.
# The new CLIP and prior are those of the preset that the run would have without --from.
minutes: 60
clip:
  train: {share: 1}
prior:
  train: {share: 0.3}
decoder:
  train:
    - {share: 8, batch_size: 32, lr: 1.0e-4}
drawing: {cond_scale: 2.0, prior_cond_scale: 1.5, prior_num_samples: 1}
