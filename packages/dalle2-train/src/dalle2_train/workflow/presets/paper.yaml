# The widths, depths, sizes and steps of Ramesh et al. (2022), appendix C, in our networks.
# Batches are per process: 64 processes give the paper's, and a quarter of its CLIP's.
clip:
  model: {visual_image_size: 256, visual_patch_size: 16, dim_image: 1280, visual_enc_depth: 32, visual_heads: 16,
          visual_dim_head: 80, dim_text: 1024, text_enc_depth: 24, text_heads: 16, text_seq_len: 77,
          num_text_tokens: 49408, dim_latent: 1024}
  train: {steps: 400000, batch_size: 128, lr: 3.0e-4, wd: 0.2, betas: [0.9, 0.98], use_ema: false}
prior:
  model:
    net: {kind: transformer, dim: 2048, depth: 24, heads: 32, max_text_len: 77, normformer: true}
    standardize_embeds: true
    cond_drop_prob: 0.1
    sampler: ddpm
    sample_timesteps: 64
  train: {steps: 600000, batch_size: 64, lr: 1.1e-4, wd: 0.06, betas: [0.9, 0.96], eps: 1.0e-6, ema_beta: 0.9999}
vqgan:
  model: {kind: vqgan, dim: 128, layers: 2, latent_dim: 4, vq_codebook_size: 8192, vq_codebook_dim: 4, vq_commitment_weight: 0.02}
  train: {steps: 200000, batch_size: 8, lr: 1.0e-4}
decoder:
  model:
    image_sizes: [64, 256, 1024]
    unets:
      - {kind: unet, dim: 512, dim_mults: [1, 2, 3, 4], num_resnet_blocks: 3, resnet_groups: 32, cond_dim: 2048,
         cond_on_text_encodings: true, max_text_len: 77, self_attn: [false, true, true, true], attn_dim_head: 64,
         cosine_sim_self_attn: true, zero_init_residual: true, checkpoint_during_training: true}
      - {kind: unet, dim: 320, dim_mults: [1, 2, 3, 4], num_resnet_blocks: 3, resnet_groups: 32, cross_attn: false,
         attend_at_middle: false, zero_init_residual: true}
      - {kind: unet, dim: 192, dim_mults: [1, 1, 2, 2, 4, 4], resnet_groups: 32, cross_attn: false, attend_at_middle: false,
         zero_init_residual: true}
    random_crop_sizes: [null, 64, 256]
    beta_schedule: [cosine, cosine, linear]
    sample_timesteps: [250, 27, 15]
    standardize_embeds: true
  train:
    - {steps: 800000, batch_size: 32, max_batch_size: 8, lr: 1.2e-4, wd: 0, betas: [0.9, 0.999], ema_beta: 0.9999}
    - {steps: 1000000, batch_size: 16, lr: 1.2e-4, wd: 0, betas: [0.9, 0.999], ema_beta: 0.9999}
    - {steps: 1000000, batch_size: 8, lr: 1.0e-4, wd: 0, betas: [0.9, 0.999], ema_beta: 0.9999}
drawing: {cond_scale: 2.0, prior_cond_scale: 1.0, prior_num_samples: 2}
