"""What the operator, the worker and diffusionctl share: spec, policy, rules, reasons and report."""
