project:
  type: website

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    code-overflow: wrap
    grid:
      body-width: 1050px
      margin-width: 180px

filters: [no-source-links.lua]

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    contents:
      - index.ipynb
      - section: Tutorials
        contents: [tutorial_workers.ipynb, tutorial_sizes.ipynb, tutorial_gpus.ipynb]
      - section: Data
        contents: [loaders.ipynb, streams.ipynb]
      - section: Training
        contents: [distributed.ipynb, clusters.ipynb, huggingface.ipynb, recipes.ipynb, survival.ipynb]
      - section: Faster
        contents: [speed.ipynb, tuning.ipynb]
      - command.ipynb
      - troubleshooting.ipynb

metadata-files: [nbdev.yml]
