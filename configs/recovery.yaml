# Kill a worker in the middle of training, and expect the group to restart from its checkpoint.
# The launch step runs a program.
cluster:
  jobs: {worker: 2}
steps:
  - launch:
      script: programs/mirrored.py
      args: [--checkpoints, "{scratch}", --pause, 0.1]
      max_restarts: 1
  - wait_for_log: {task: worker:1, text: step 12}
  - kill: worker:1
  - wait_for_log: {task: worker:0, text: '"ok": true'}
  - wait
