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
  - Make a model: [data.md, labelling.md, training.md, scoring.md]
  - Use it: [captioning.md, models.md, shipping.md]
  - The papers: [gpc.md, mlaic.md, papers.md, datasets.md, studies.md]
  - Go further: [fine-tuning.md, running.md, python.md, architecture.md]
  - Look up: [results.md, reference.md, glossary.md, repository/CHANGELOG.md]
