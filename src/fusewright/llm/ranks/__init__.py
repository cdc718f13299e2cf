"""One model over the ranks of torch.distributed. Rank 0 schedules, and the others follow."""
