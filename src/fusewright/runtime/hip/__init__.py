"""AMD GPUs, through ROCm's HIP runtime."""
