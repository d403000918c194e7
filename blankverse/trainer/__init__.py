"""The mesh, the step, the loop, and everything that a run keeps on disk."""
