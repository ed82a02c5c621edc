"""The Kubernetes operator, which turns each DiffusionDeployment into worker pods and reports their status.

A watch event puts a resource's name on a work queue, and the reconciler takes it from there. Each layer
imports only those below it:

    manager      starts the process and connects the other layers
    gateway      a second program, diffusion-gateway, which shares the layers below
    metrics      the Prometheus metrics. Beside it, fatal_errors explains why either program has ended
    deployment   everything specific to DiffusionDeployments: the reconciler, manifests and status
    controller   generic machinery: watches, a predicate, the work queue and leader election
    kube         the API client, and helpers for Kubernetes objects

Nothing in this package is public API.
"""
