apiVersion: v2
name: diffusion-operator
description: Runs diffusion models on GPUs too small to hold them
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.31.0-0"
