site_name: diffusion-operator
site_dir: out/site
use_directory_urls: false # So that the pages can be opened as files, without a server.

theme:
  name: readthedocs
  highlightjs: false # It would be loaded from another host.
extra_css: [extra.css]
hooks: [dev/mkdocs_hooks.py]

# `make docs` builds in strict mode, which turns each of these warnings into an error.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Start here:
      - getting-started.md
      - concepts.md
      - what-has-run.md
      - troubleshooting.md
  - Models:
      - models.md
      - modular-pipelines.md
      - model-defaults.md
      - model-sources.md
      - components.md
      - single-files.md
      - quantisation.md
      - loras.md
  - Memory and speed:
      - offload.md
      - memory.md
      - host-store.md
      - platforms.md
      - speed.md
      - multi-gpu.md
      - performance.md
  - Requests:
      - api.md
      - Edits and uploads: edits.md
      - video-jobs.md
      - Open WebUI: how-to/open-webui.md
      - LiteLLM: how-to/litellm.md
  - Operate:
      - gateway.md
      - pools.md
      - how-to/many-models.md
      - Rollouts and upgrades: operations.md
      - clusters.md
      - security.md
      - monitoring.md
  - Look up:
      - reference.md
      - diffusionctl.md
      - vllm-omni.md
      - public-api.md
  - Contribute:
      - architecture.md
      - development.md
      - how-to/platform-plugin.md
