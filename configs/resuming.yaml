# What a drill does, by hand: a clean run, and then one that loses a worker twice and must give the same.
# The launch steps run a program. Try: tfcluster run configs/resuming.yaml --set victim=worker:0
vars: {victim: worker:1}
cluster:
  jobs: {worker: 2}
steps:
  - launch: {script: programs/resumable.py, args: ["{scratch}"]}
  - keep: {name: weights, pattern: "weights .*"}

  - launch: {script: programs/resumable.py, args: ["{scratch}"], new_scratch: true, hold: true, max_restarts: 2}
  # With hold, the programs stand still at that very moment until the next step has struck.
  - wait_for_file: {path: "{scratch}/next.npz", when: writing, nth: 2, hold: true}
  - kill: ${victim}
  - wait_for_log: {task: worker:0, pattern: "^step 15$", attempt: 1, hold: true}
  - preempt: worker:0
  - repeat: {times: 2, as: index, steps: [{expect_output: {task: "worker:${index}", text: step 24}}]}
  - expect_run: {restarts: 2, blamed: "${victim}"}
  - expect_same: weights
