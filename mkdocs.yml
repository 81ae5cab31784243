site_name: mpipar
site_description: Sharded tensors and parallel training over MPI, in NumPy style
use_directory_urls: false
exclude_docs: "*.py"
hooks: [docs/reference.py]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}

nav:
  - Home: index.md
  - tutorial.md
  - pytorch.md
  - science.md
  - Guides:
      - autoshard.md
      - parallelism.md
      - halos.md
      - sequences.md
      - experts.md
      - jit.md
      - control-flow.md
      - operators.md
      - strategies.md
      - precision.md
      - training.md
      - data.md
      - checkpoints.md
      - gpt.md
      - launching.md
      - collectives.md
      - inspecting.md
      - testing.md
      - troubleshooting.md
      - porting.md
      - mindspore.md
      - paddle.md
      - performance.md
  - Reference:
      - reference/world.md
      - reference/tensors.md
      - reference/operators.md
      - reference/compiling.md
      - reference/nn.md
      - reference/optim.md
      - reference/io.md
      - reference/models.md
      - reference/tools.md
      - reference/errors.md
  - Contributing:
      - architecture.md
