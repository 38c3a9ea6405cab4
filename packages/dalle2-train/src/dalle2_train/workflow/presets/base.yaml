# Days on one GPU or a few, with 100,000 images or more. Best with a pretrained --clip.
# The learning rates follow tiny's, as those of small do. Over so many steps, Muon needs more weight decay to keep
# the weights from growing (Liu et al., 2025).
minutes: 1440
clip:
  model: {visual_image_size: 128, visual_patch_size: 16, dim_image: 512, visual_enc_depth: 12, dim_text: 512,
          text_enc_depth: 6, text_seq_len: 77, num_text_tokens: 49408, dim_latent: 512}
  train: {share: 1.5, max_epochs: 30, batch_size: 512, optimizer: muon, lr: 2.1e-3, wd: 0.2, betas: [0.9, 0.98]}
prior:
  model:
    net: {kind: transformer, dim: 768, depth: 12, heads: 12, max_text_len: 77, normformer: true}
    standardize_embeds: true
    cond_drop_prob: 0.1
    sampler: dpmpp_2m_sde
    sample_timesteps: 64
  train: {share: 1.5, max_epochs: 100, batch_size: 256, optimizer: muon, lr: 1.4e-3, wd: 0.1}
vqgan:
  model: {kind: vqgan, dim: 128, layers: 2, latent_dim: 4, vq_codebook_size: 8192, vq_codebook_dim: 4, vq_commitment_weight: 0.02}
  train: {share: 2, batch_size: 32, lr: 1.0e-4}
decoder:
  model:
    image_sizes: [64, 256]
    unets:
      - {kind: unet, dim: 192, dim_mults: [1, 2, 3, 4], layout: lean, num_resnet_blocks: 3, resnet_groups: 32,
         cond_dim: 512, cond_on_text_encodings: true, max_text_len: 77, self_attn: [false, false, true, true],
         attn_dim_head: 64, attn_heads: 8, cosine_sim_self_attn: true, image_embed_mlp: true,
         resnet_pre_norm: true, zero_init_residual: true, init_cross_embed: false, init_conv_kernel_size: 3,
         final_conv_kernel_size: 3}
      - {kind: unet, dim: 128, dim_mults: [1, 2, 3, 4], layout: lean, patch_size: 2, resnet_groups: 32, cross_attn: false,
         attend_at_middle: false, resnet_pre_norm: true, zero_init_residual: true, init_cross_embed: false,
         init_conv_kernel_size: 3, final_conv_kernel_size: 3}
    random_crop_sizes: [null, 128]
    use_noise_for_lowres_cond: [false, true]
    standardize_embeds: true
    predict_v: true
    beta_schedule: cosine
    learned_variance: false
    sampler: dpmpp_2m_sde
    sample_timesteps: [50, 25]
  train:
    - {share: 7, batch_size: 128, optimizer: muon, lr: 1.0e-3, wd: 0.1, decay_share: 0.7}
    - {share: 3, batch_size: 64, optimizer: muon, lr: 1.25e-3, wd: 0.1, decay_share: 0.7}
drawing: {cond_scale: 2.0, prior_cond_scale: 1.0, prior_num_samples: 2}
# This lies on top where an option asks for AdamW, or the run goes on from copies that version 0.1 made.
with_adamw:
  clip: {train: {optimizer: adamw, lr: 5.0e-4}}
  prior: {train: {optimizer: adamw, lr: 2.0e-4, wd: 0.06, max_batch_size: 128}}
  decoder: {train: {optimizer: adamw, lr: 2.0e-4, wd: 0.01, decay_share: 0.5, max_batch_size: 32}}
