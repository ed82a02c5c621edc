"""What makes a step compute faster: attention kernels, compilation, step caches and splits over ranks."""
