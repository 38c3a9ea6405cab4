# On top of tiny, for data with about one caption for each image. Every stage must then remember each image.
clip:
  # A wide embedding that holds the layout, so that the Unet has less to remember.
  model: {dim_latent: 128, dim_text: 128, text_dim_head: 32, reconstruction_loss_weight: 5}
  train: {share: 0.8, max_share: 2, max_epochs: 100}
prior:
  model:
    net: {kind: residual-mlp, dim: 256, depth: 4}
    predict_v: false
    sample_timesteps: 32
  # It still draws its training images better long after its held-out loss has begun to rise.
  train: {share: 1.0, max_share: 4, max_epochs: 1500, batch_size: 768, lr: 6.0e-3, decay_share: 0.7}
decoder:
  model:
    unets:
      0: {sketch_size: 32, sketch_ratio: 6}
  train:
    0: {share: 8, batch_size: 192}
drawing: {cond_scale: 1.0}
