"""The adapter for diffusers' modular pipelines, which are the subclasses of `ModularPipeline`.

Such a pipeline is a tree of *blocks*, and each declares its components, inputs and outputs. A conditional
block chooses a branch by which *triggers* a call gives. A *workflow* is a named set of triggers, and so one
path through the tree. A *flag* is a trigger that is true or false. A *guider* is a component that holds the
guidance scale.

- `blocks.py` finds the classes that an index names, and `workflows.py` decides what is offered.
- `inputs.py`, `descriptions.py` and `guiders.py` read what the blocks take. `parameters.py` says which of
  that a request may set, and `forms.py` makes call forms of it.
- `building.py` builds the pipeline, `arguments.py` translates a request, and `calling.py` runs it.
- `safety.py` handles a safety checker from another package.
- `prompt_encoding.py` and `upsampling.py` wrap the steps that encode and rewrite the prompt.

Only `pipelines/registry.py` imports this package.
"""
