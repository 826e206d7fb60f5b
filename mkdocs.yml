site_name: w2s_torch
use_directory_urls: false # so that site/index.html can be opened as a file

theme:
  name: material
  font: false # the default fonts are loaded from the network
  features: [content.code.copy, navigation.indexes, navigation.sections]

extra_css: [site.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 1
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - getting-started.md
  - labeling.md
  - glossary.md
  - Data:
      - data.md
      - tasks.md
      - images.md
      - encoders.md
  - Teachers and students:
      - loop.md
      - learners.md
      - methods.md
      - teachers.md
      - networks.md
      - finetuning.md
      - relabel.md
      - inference.md
      - estimators.md
  - Experiments:
      - configuration.md
      - sweeps.md
      - limits.md
      - ladder.md
      - reports.md
      - theory.md
      - forecasting.md
  - Benchmarks:
      - benchmarks/students.md
      - benchmarks/auto.md
      - benchmarks/ladder.md
      - benchmarks/review.md
      - benchmarks/teachers.md
      - benchmarks/finetuning.md
      - benchmarks/relabel.md
      - benchmarks/bridge.md
      - benchmarks/ntk_lora.md
      - benchmarks/choices.md
      - benchmarks/solvers.md
      - benchmarks/kernels.md
      - benchmarks/encoding.md
      - benchmarks/theory.md
      - benchmarks/forecast.md
      - benchmarks/scale.md
      - benchmarks/features.md
      - benchmarks/sweeps.md
      - benchmarks/reports.md
      - benchmarks/gpu.md
  - API reference:
      - api/index.md
      - w2s_torch: api/w2s_torch.md
      - learners: api/learners.md
      - solvers: api/solvers.md
      - loop: api/loop.md
      - sources: api/sources.md
      - encoders: api/encoders.md
      - estimators: api/estimators.md
      - reporting: api/reporting.md
      - theory: api/theory.md
  - Development:
      - architecture.md
