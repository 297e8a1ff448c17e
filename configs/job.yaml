# A whole training job: a chief, two workers, a parameter server, an evaluator and a tf.data service.
#
#   tfcluster launch --config configs/job.yaml --data-service 2 -e CHECKPOINTS=FOLDER   runs it
#   tfcluster run configs/job.yaml                                                      also breaks it on the way
cluster:
  jobs:
    chief: {tasks: 1, script: programs/chief.py}
    worker: {tasks: 2, serve: true}
    ps: {tasks: 1, serve: true}
    evaluator: {tasks: 1, script: programs/evaluator.py}
steps:
  - launch: {data_service: 2, env: {CHECKPOINTS: "{scratch}"}}
  - wait_for_log: {task: chief:0, text: round 2}
  - kill: data_worker:1
  - wait_for_log: {task: chief:0, text: round 4}
  - restart: data_worker:1
  - wait_for_log: {task: data_worker:1, text: "serving data_worker:1"}
  - wait_for_log: {task: data_worker:1, text: "serving data_worker:1"}
  # From here on, all data comes from the worker that was restarted.
  - kill: data_worker:0
  - wait_for_log: {task: evaluator:0, text: '"ok": true'}
  - wait
