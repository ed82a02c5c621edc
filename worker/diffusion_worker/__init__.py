"""The worker: serves one diffusers pipeline, streaming its weights to the device."""
