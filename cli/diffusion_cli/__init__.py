"""diffusionctl: checks and converts manifests, with no cluster and no torch."""
