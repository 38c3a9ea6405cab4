# The default with --from, in place of finetune, for models of 300 million parameters or more, such as Karlo
# and Kandinsky. What it does not state is as in finetune.
minutes: 60
prior:
  train: {share: 1, max_epochs: 100, batch_size: 32, max_batch_size: 8, lr: 1.0e-5, use_ema: false}
decoder:
  # Upsamplers know nothing of subjects or styles, and cost the most to train.
  train:
    - {share: 6, batch_size: 8, max_batch_size: 1, lr: 1.0e-5, use_ema: false}
    - {frozen: true, share: 3, batch_size: 4, max_batch_size: 1, lr: 1.0e-5, use_ema: false}
tuning: {samples: 128}
evaluation: {validation_samples: 8, samples: 32, pictures: 4, prompts: 4, batch_size: 2}
