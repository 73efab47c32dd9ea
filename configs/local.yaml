# Three nodes on this machine: fab launch --cluster configs/local.yaml
name: laptop
provider: local
workers: {count: 2}
workdir: ..
