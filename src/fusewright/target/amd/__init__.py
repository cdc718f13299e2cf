"""AMD GPUs: the chips, their instructions, the lowering and the linker."""
