# Seconds on any machine. It shows that a set-up works, and learns nothing worth looking at.
steps: 10
clip:
  model: {visual_type: conv, visual_image_size: 16, dim_image: 16, visual_enc_depth: 0, dim_text: 16,
          text_enc_depth: 1, text_heads: 2, text_dim_head: 8, text_seq_len: 77, num_text_tokens: 2000,
          dim_latent: 16}
  train: {batch_size: 8, lr: 2.0e-3}
prior:
  model:
    net: {kind: transformer, dim: 16, depth: 1, heads: 2, dim_head: 8, max_text_len: 0}
    standardize_embeds: true
    cond_drop_prob: 0.1
    sample_timesteps: 4
  train: {batch_size: 8, lr: 2.0e-3}
vqgan:
  model: {kind: vqgan, dim: 8, layers: 1, latent_dim: 4, use_attn: false, vq_codebook_size: 16, vq_codebook_dim: 4,
          perceptual_loss_weight: 0, discr_layers: 2}
  train: {batch_size: 8, lr: 2.0e-3}
decoder:
  model:
    image_sizes: [16]
    unets:
      - {kind: unet, dim: 8, dim_mults: [1, 2], layout: lean, patch_size: 2, num_resnet_blocks: 1, cross_attn: false,
         attend_at_middle: false, init_cross_embed: false, init_conv_kernel_size: 3}
    standardize_embeds: true
    predict_v: true
    learned_variance: false
    sample_timesteps: 4
  train:
    - {batch_size: 8, lr: 2.0e-3}
evaluation: {validation_samples: 16, pictures: 4, prompts: 4}
