"""StyleGAN2 in plain PyTorch. These files are copied into every version that runs, so they import no modelops."""
