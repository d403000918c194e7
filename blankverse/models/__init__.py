"""One configurable block, the three stacks built from it, their heads and the chunked loss."""
