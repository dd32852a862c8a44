"""moefuse beside the fastest public MoE kernels, on one GPU. README.md has the method."""
