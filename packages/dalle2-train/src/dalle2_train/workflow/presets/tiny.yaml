# Minutes to hours on a CPU, or a few minutes on a GPU.
minutes: 10
clip:
  model: {visual_type: conv, visual_image_size: 32, dim_image: 128, visual_enc_depth: 1, dim_text: 64,
          text_enc_depth: 1, text_heads: 4, text_dim_head: 16, text_seq_len: 77, dim_latent: 32}
  train: {share: 1.2, max_epochs: 30, batch_size: 128, optimizer: muon, lr: 6.0e-3}
prior:
  model:
    net: {kind: transformer, dim: 96, depth: 3, heads: 3, dim_head: 32, ff_mult: 2, max_text_len: 0}
    standardize_embeds: true
    predict_v: true
    cond_drop_prob: 0.1
    sampler: dpmpp_2m_sde
    sample_timesteps: 64
  train: {share: 0.6, max_epochs: 200, batch_size: 256, optimizer: muon, lr: 4.0e-3}
vqgan:
  model: {kind: vqgan, dim: 16, layers: 1, latent_dim: 4, use_attn: false, vq_codebook_dim: 4, use_vgg_and_gan: false,
          l2_recon_loss: true, vq_use_cosine_sim: false, vq_commitment_weight: 0.02}
  train: {share: 4, batch_size: 8, lr: 4.0e-3}
decoder:
  model:
    image_sizes: [32]
    # In equal time on a CPU, patches of 2 pixels beat patches of 4 at twice the width, and a norm before
    # each convolution beats one after it.
    unets:
      - {kind: unet, dim: 32, dim_mults: [1, 2, 3], layout: lean, patch_size: 2, num_resnet_blocks: 1, cross_attn: false,
         attend_at_middle: false, image_embed_mlp: true, resnet_pre_norm: true, zero_init_residual: true,
         resnet_groups: 2, init_cross_embed: false, init_conv_kernel_size: 3, final_conv_kernel_size: 3}
      - {kind: unet, dim: 32, dim_mults: [1, 2], layout: lean, patch_size: 2, num_resnet_blocks: 1, cross_attn: false,
         attend_at_middle: false, resnet_pre_norm: true, zero_init_residual: true,
         resnet_groups: 2, init_cross_embed: false, init_conv_kernel_size: 3, final_conv_kernel_size: 3}
    random_crop_sizes: [null, 32]
    standardize_embeds: true
    # A narrow Unet learns the clean image far sooner than v, for which it must carry the noise through.
    predict_x_start: true
    min_snr_gamma: 20
    min_snr_offset: 1
    beta_schedule: cosine
    learned_variance: false
    sampler: dpmpp_2m_sde
    sample_timesteps: [24, 12]
    # Each pixel of a patch has its own weights, whose small errors draw a grid on flat areas.
    deblock: 0.02
  # Muon reaches a lower held-out loss than AdamW in the same time; a higher rate gains next to nothing.
  train:
    - {share: 8, batch_size: 48, optimizer: muon, lr: 2.5e-3, decay_share: 0.7}
    - {share: 3, batch_size: 32, optimizer: muon, lr: 2.5e-3, decay_share: 0.7}
# A CFG scale of 2 brings the images much nearer to the data than 1 does, and 3.5 overshoots.
drawing: {cond_scale: 2.0, prior_cond_scale: 1.5, prior_num_samples: 1}
# This lies on top where `run` trains every model anew, and no option is meant for the transformer.
from_nothing:
  prior:
    # In equal time it learns far more than the transformer, and so can also learn what a prompt leaves open.
    model:
      net: {kind: residual-mlp, dim: 192, depth: 3}
    shortened_share: 0.4
    # With half this share, the prior holds back a run of a few minutes.
    train: {share: 1.2, max_epochs: 400, batch_size: 384, lr: 6.0e-3, decay_share: 0.7}
  decoder: {perceptual_weight: 0.6}
