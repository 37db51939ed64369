site_name: funcrnn
strict: true
use_directory_urls: false  # The links then work straight from the disk too.
theme:
  name: material
  font: false
  features: [toc.integrate, navigation.footer, content.code.copy]
nav:
  - Home: index.md
  - Recurrent networks:
      - sequences.md
      - cells.md
      - layers.md
      - language-models.md
      - decoding.md
      - own-cells.md
      - graphs.md
      - examples.md
      - coming-from.md
  - Any loop:
      - scan.md
      - accelerate.md
      - libraries.md
      - long-series.md
  - Training:
      - training.md
      - own-loss.md
      - batches.md
      - forecasting.md
      - saving.md
      - devices.md
      - command-line.md
      - rmsprop.md
      - plots.md
  - In and out:
      - interop.md
      - flax.md
      - c.md
      - pedal.md
      - onnx.md
  - Speed:
      - performance.md
      - precision.md
      - accelerators.md
      - results.md
  - Reference:
      - api/index.md
      - api/sequences.md
      - api/unroll.md
      - api/loops.md
      - api/cells.md
      - api/layers.md
      - api/models.md
      - api/own-cells.md
      - api/batching.md
      - api/training.md
      - api/rmsprop.md
      - api/interop.md
      - api/formats.md
      - api/exports.md
      - api/plots.md
      - api/command-line.md
      - api/accelerators.md
      - file-format.md
      - compatibility.md
      - architecture.md
hooks: [docs/notebooks.py]
extra_css: [extra.css]
exclude_docs: |
  *.py
  __pycache__/
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: {pygments_lang_class: true}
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
