# One environment for all rules. Snakemake puts its own obbstack on each script's import path.
channels: [conda-forge]
dependencies:
  - python=3.11
  - pip
  - pip:
      - filelock
      - huggingface-hub
      - jinja2
      - matplotlib
      - numba>=0.61
      - numpy>=2
      - pandas>=2.3.3
      - pillow
      - pyarrow>=18
      - pydantic>=2.9
      - pyogrio>=0.10
      - pyyaml
      - rasterio>=1.4
      - rich
      - safetensors
      - shapely>=2.1
      - threadpoolctl
      - timm>=1.0.32
      - torch>=2.11
