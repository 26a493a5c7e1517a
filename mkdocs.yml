# `make docs` gathers the README, the pages and what they link to in build/manual.
site_name: adversarial-gym
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false  # so that the site opens from a folder
theme:
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            inherited_members: false
            filters: ["!^_"]
nav:
  - README.md
  - Tutorial: docs/tutorial.md
  - Finding weak points:
      - docs/audit.md
      - docs/patches.md
      - docs/timed.md
      - docs/natural.md
      - docs/comparing.md
      - docs/edits.md
  - Mending them:
      - docs/hardening.md
      - docs/training-under-attack.md
  - Your agent and env:
      - docs/victims.md
      - docs/torch.md
      - docs/sb3.md
      - docs/onnx.md
      - docs/jax.md
      - docs/memory.md
      - docs/robots.md
      - docs/envs.md
  - Attacks on their own:
      - docs/wrappers.md
      - docs/attacks.md
      - docs/clone.md
      - docs/seba.md
      - docs/writing-an-attack.md
      - docs/world-model.md
      - docs/training-agents.md
      - agents/README.md
  - Look-up:
      - docs/words.md
      - docs/reference.md
      - docs/command-line.md
      - docs/findings.md
      - docs/checkpoints.md
      - docs/method.md
      - docs/hardening-method.md
      - docs/seba-method.md
      - docs/results.md
      - docs/development.md
      - CHANGELOG.md
