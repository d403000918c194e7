"""Planning a job for hardware that is absent, and sending it to a scheduler."""
