# The default on a CPU when --from names a Unet that takes no prompts, and the data has captions.
# The new CLIP and prior are those of the preset that the run would have without --from.
minutes: 30
clip:
  train: {share: 1.2}
prior:
  train: {share: 0.3}
decoder:
  model:
    # A CPU takes too few images through the base to teach it the embedding, so small networks learn that.
    unets:
      0:
        side:
          base_lr_scale: 0.02
          unet: {dim: 32, dim_mults: [1, 2, 3], layout: lean, patch_size: 2, num_resnet_blocks: 1, cross_attn: false,
                 attend_at_middle: false, image_embed_mlp: true, resnet_pre_norm: true, zero_init_residual: true,
                 resnet_groups: 2, init_cross_embed: false, init_conv_kernel_size: 3, final_conv_kernel_size: 3}
  train:
    - {share: 8, batch_size: 48, optimizer: muon, lr: 2.5e-3, decay_share: 0.7}
drawing: {cond_scale: 1.5, prior_cond_scale: 1.5, prior_num_samples: 1}
# Every image that is scored goes through the base.
evaluation: {validation_samples: 32, samples: 256, pictures: 8, prompts: 16}
