site_name: captioner
strict: true
use_directory_urls: false
theme: {name: readthedocs, highlightjs: false, navigation_depth: 2}
extra_css: [manual.css]
hooks: [scripts/manual_site.py]
validation: {anchors: warn, unrecognized_links: warn, nav: {omitted_files: ignore}}
nav:
  - Overview: index.md
  - tutorial.md
  - Make a model: [data.md, labelling.md, training.md, running.md]
  - Use it: [captioning.md, models.md, shipping.md]
  - Measure it: [scoring.md, studies.md, results.md]
  - Go further: [papers.md, gpc.md, mlaic.md, datasets.md, fine-tuning.md, python.md, architecture.md]
  - Look up: [reference.md, glossary.md, repository/CHANGELOG.md]
