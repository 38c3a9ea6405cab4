"""The autoencoder of latent diffusion. Building one needs the `vqgan` extra; its config does not."""
