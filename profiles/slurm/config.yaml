executor: slurm
jobs: 32
# Here and not in a rule, where a retry would stay inside the first, too small allocation.
retries: 3
latency-wait: 60
local-cores: 2
config:
  - require_gpu=True
