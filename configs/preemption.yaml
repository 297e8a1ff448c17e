# Parameter-server training carries on while a worker is away. The launch step runs a program.
cluster:
  jobs: {chief: 1, worker: 2, ps: 1}
steps:
  - launch: {script: programs/parameter_server.py, args: [0.1], serve: [worker, ps]}
  - wait_for_log: {task: chief:0, text: round 5}
  - kill: worker:1
  - sleep: 300ms
  - restart: worker:1
  - wait_for_log: {task: chief:0, text: '"ok": true'}
  - wait
