# In place of distill, for models of 300 million parameters or more, such as Karlo and Kandinsky.
minutes: 120
distill: {teacher_steps: 24}
prior: {train: {lr: 0}}
decoder:
  train:
    - {share: 8, batch_size: 4, max_batch_size: 1, lr: 1.0e-5, use_ema: false}
    - {share: 3, batch_size: 2, max_batch_size: 1, lr: 1.0e-5, use_ema: false}
