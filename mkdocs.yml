site_name: domainbed_ext
site_description: Domain generalization with DomainBed's interfaces
# The pages also open straight from the disk.
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
hooks: [docs/add_results.py]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
nav:
  - index.md
  - Tutorials: [reproducing.md, deploying.md]
  - Training: [methods.md, training.md, backbones.md, addons.md]
  - Data: [datasets.md, sheets.md, images.md]
  - Experiments: [sweeps.md, tables.md, results/README.md]
  - Models: [models.md, new_site.md]
  - Your own code: [extending.md, domainbed.md]
  - Reference: [reference.md, api.md, performance.md, limits.md]
