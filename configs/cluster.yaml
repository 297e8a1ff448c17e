# A cluster config: tfcluster up configs/cluster.yaml
cluster:
  jobs:
    worker:
      tasks: 2
      threads: 1
    ps: 1
