"""Planning a job without the hardware, submitting it to a scheduler, and checking that a machine can train."""
