# About an hour on one GPU, or a night on a CPU. It is trained as tiny is, with each learning rate divided by the
# square root of how much wider the network is.
minutes: 60
clip:
  model: {visual_type: conv, visual_image_size: 64, dim_image: 256, visual_enc_depth: 2, dim_text: 192,
          text_enc_depth: 3, text_heads: 6, text_dim_head: 32, text_seq_len: 77, dim_latent: 128}
  train: {share: 1.2, max_epochs: 30, batch_size: 256, optimizer: muon, lr: 3.5e-3, wd: 0.05}
prior:
  model:
    net: {kind: transformer, dim: 256, depth: 6, heads: 4, dim_head: 64, max_text_len: 0}
    standardize_embeds: true
    predict_v: true
    cond_drop_prob: 0.1
    sampler: dpmpp_2m_sde
    sample_timesteps: 64
  train: {share: 0.8, max_epochs: 200, batch_size: 512, optimizer: muon, lr: 2.4e-3}
vqgan:
  model: {kind: vqgan, dim: 64, layers: 2, latent_dim: 4, vq_codebook_size: 4096, vq_codebook_dim: 4, perceptual_loss_weight: 0,
          l2_recon_loss: true, vq_use_cosine_sim: false, vq_commitment_weight: 0.02}
  train: {share: 2, batch_size: 32, lr: 3.0e-4}
decoder:
  model:
    image_sizes: [64]
    unets:
      - {kind: unet, dim: 96, dim_mults: [1, 2, 3], layout: lean, patch_size: 2, cross_attn: false,
         self_attn: [false, false, true], attn_heads: 8, cosine_sim_self_attn: true, image_embed_mlp: true,
         resnet_pre_norm: true, zero_init_residual: true, init_cross_embed: false, init_conv_kernel_size: 3,
         final_conv_kernel_size: 3}
      - {kind: unet, dim: 64, dim_mults: [1, 2, 3], layout: lean, patch_size: 2, cross_attn: false, attend_at_middle: false,
         resnet_pre_norm: true, zero_init_residual: true, init_cross_embed: false, init_conv_kernel_size: 3,
         final_conv_kernel_size: 3}
    random_crop_sizes: [null, 64]
    standardize_embeds: true
    # A narrow Unet learns the clean image far sooner than v, for which it must carry the noise through.
    predict_x_start: true
    min_snr_gamma: 20
    min_snr_offset: 1
    beta_schedule: cosine
    learned_variance: false
    sampler: dpmpp_2m_sde
    sample_timesteps: [32, 16]
    deblock: 0.02
  train:
    - {share: 8, batch_size: 64, optimizer: muon, lr: 1.4e-3, decay_share: 0.7}
    - {share: 3, batch_size: 32, optimizer: muon, lr: 1.8e-3, decay_share: 0.7}
drawing: {cond_scale: 2.0, prior_cond_scale: 1.5, prior_num_samples: 1}
from_nothing:
  prior:
    model:
      net: {kind: residual-mlp, dim: 384, depth: 4}
    shortened_share: 0.4
    train: {max_epochs: 400, lr: 4.2e-3, decay_share: 0.7}
  decoder: {perceptual_weight: 0.6}
