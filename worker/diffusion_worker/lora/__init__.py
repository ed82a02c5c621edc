"""Reads LoRA files, and applies them to a request's models.

A note on the terms. A *layer* is what a file's keys name, by its trainer's naming. A *change* is the matrix
that the file adds to that layer's weight or bias. An *update* aims some rows of a change at some rows of one
of the model's tensors, since one layer of the original code can be several of diffusers'.

    keys.py            a key -> a layer's name, and which part of a change the tensor is
    minimax_h3.py      that family's layers -> the usual order of rows, and their alpha
    components.py      a layer's name -> the component that its prefix names
    targets.py         the rest of that name -> the model's tensors, through original_names.py if need be
    changes.py         a layer's parts -> a change
    matching.py        a change and its tensors -> updates
    reader.py          a file -> its updates, if misfit.py finds that it fits the model
    size.py            updates -> the memory that they take
    survey.py          the listed files -> their sizes and fallbacks, for the planner
    host_lora.py       updates -> one buffer in host memory
    cache.py           those buffers, of all the rank's models, least recently used first
    model_loras.py     a request's files -> its buffers, which are read at their first use
    term.py            an update, with one request's scale and its tensors on the device
    patch.py           a module computes with terms for a while, through linear.py and merging.py
    manager.py         each request gets its own LoRAs on the device

Checking needs only the meta models and the file's header, so the preflight decides just as a worker does.
"""
