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
      - section: Reference
        contents:
          - loaders.ipynb
          - images.ipynb
          - workers.ipynb
          - fast_step.ipynb
          - shapes.ipynb
          - distributed.ipynb
          - clusters.ipynb
          - huggingface.ipynb
          - streams.ipynb
          - recipes.ipynb
          - sampler.ipynb
          - speed.ipynb
          - gpu.ipynb
          - tuning.ipynb
          - survival.ipynb
          - serving.ipynb
          - command.ipynb
      - section: Help
        contents: [migrating.ipynb, troubleshooting.ipynb]

metadata-files: [nbdev.yml]
