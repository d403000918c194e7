"""The experts of an MoE layer: sorting tokens by expert, and the grouped matmul with its backends."""
