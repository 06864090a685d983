site_name: quorumfit
site_description: Fit models to big, dirty, scattered data, though rows are corrupt and machines fail.
use_directory_urls: false  # So that site/index.html can be read without a server.

nav:
  - Home: index.md
  - Getting started: getting-started.md
  - Tutorial: tutorial.md
  - "Tutorial: four hospitals": hospitals.md
  - Guides:
      - Regression: regression.md
      - Counts and amounts: counts.md
      - Formulas: formulas.md
      - Sites: sites.md
      - PCA and covariance: pca-and-covariance.md
      - Classification: classification.md
      - Wrong and missing cells: cells.md
      - Files: files.md
      - Clusters and faults: clusters.md
      - Streams: streams.md
      - Your own learner: own-learner.md
      - Diagnostics: diagnostics.md
      - Saved models: saved-models.md
  - Background:
      - The method and its limits: method.md
      - Guarantees: theory.md
      - The paper's experiments: experiments.md
      - Benchmarks: benchmarks.md
  - Reference:
      - Coming from other tools: migrating.md
      - API: api.md
      - Command line: command-line.md
      - Architecture: architecture.md

validation:
  omitted_files: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options:
              ignore_init_summary: true
              warn_unknown_params: false  # Several parameters share one entry.
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
