"""From a checkpoint to tensors on the host: files, headers, the plan, loading and pinning."""
