# `pre-commit install` turns these on. They call the Makefile, so they use the same tools and versions as CI.
repos:
- repo: local
  hooks:
  - id: lint
    name: ruff, mypy and import-linter
    entry: make lint
    language: system
    files: \.pyi?$|^setup\.cfg$|^pyproject\.toml$|^tox\.ini$
    pass_filenames: false
  - id: workflows
    name: actionlint
    entry: make lint-workflows
    language: system
    files: ^\.github/workflows/
    pass_filenames: false
