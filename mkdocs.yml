site_name: veritune
site_dir: build/site
strict: true
theme: readthedocs
extra_css: [site.css]
validation:
  omitted_files: warn
  anchors: warn
hooks:
  - scripts/mkdocs_references.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
nav:
  - Contents: README.md
  - tutorial.md
  - concepts.md
  - Guides:
      - programs.md
      - autotune.md
      - engines.md
      - tuning.md
      - languages.md
      - serving.md
      - sharing.md
      - team.md
      - upgrades.md
  - examples.md
  - troubleshooting.md
  - Reference:
      - python.md
      - cli.md
      - http.md
      - checks.md
      - search.md
      - timing.md
      - lookup.md
      - autotune-rules.md
      - service.md
      - jobs.md
      - other-tools.md
      - format.md
      - kernels.md
  - benchmarks.md
  - code.md
