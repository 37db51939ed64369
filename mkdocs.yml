site_name: funcrnn
strict: true
theme:
  name: material
  font: false
nav:
  - Home: index.md
  - Guides:
      - sequences.md
      - cells.md
      - graphs.md
      - rmsprop.md
      - training.md
      - interop.md
      - plots.md
      - examples.md
      - coming-from.md
  - Speed:
      - performance.md
      - accelerators.md
  - Reference:
      - api.md
      - file-format.md
      - compatibility.md
      - architecture.md
extra_css: [extra.css]
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/docstrings.py]
            filters: ["!^_", "!^(activations|pullback|advice_on_arguments)$"]
            show_root_heading: true
            show_source: false
            show_bases: false
            docstring_section_style: list
            separate_signature: true
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
