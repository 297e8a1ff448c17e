# Other client processes keep working while tasks come and go, and one of them is killed.
cluster:
  jobs: {worker: 2, ps: 1}
steps:
  - start_workload: {name: steady, threads: 8}
  - start_workload: {name: doomed, threads: 4, seed: 1}
  - add: worker
  - sleep: 200ms
  - remove: worker:2
  - restart: worker:1
  - stop_workload: {name: doomed, kill: true}
  - stop_workload: steady
