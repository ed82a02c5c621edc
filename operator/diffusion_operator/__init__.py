"""The operator: watch, queue, reconcile. Manifests, diagnosis and status are pure functions."""
