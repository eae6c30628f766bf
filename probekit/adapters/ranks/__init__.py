"""Models that several processes run together: DDP, FSDP2 and transformers' tensor parallelism."""
