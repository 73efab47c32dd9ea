# Spot GPUs on AWS. `fab doctor` and `fab launch --dry-run` check it and price it for free.
name: cifar
provider: aws
workdir: ..
aws: {region: us-west-2}
workers:
  count: 4
  gpu: [L4, A10G] # any of these; more give more chances of capacity
  max_price: 0.60
setup: [pip install scikit-learn]
limits: {budget_usd: 20, idle_shutdown: 30m, max_lifetime: 12h}
