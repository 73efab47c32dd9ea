# Your own machines. Copy it beside your code as cluster.yaml, and put in your hosts and paths.
name: lab
provider: ssh
hosts:                                # the first is the master
  - gpu[01-04].example
  - me@bigbox.example:2222
  - {host: gpu09.example, gpus: [2, 3]}
shared: {path: /nfs/me/runs}          # optional: a folder that every node already sees
data: {../data: "node:/nfs/datasets"}
activate: source ~/venvs/train/bin/activate
setup:
  - pip install -r requirements.txt
env: {OMP_NUM_THREADS: 4}
