"""Networks that diffusers builds, as backbones and autoencoders. They need the extra `pretrained`."""
