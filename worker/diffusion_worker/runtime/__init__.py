"""The rank: a process that starts a pipeline on one device and runs its jobs."""
