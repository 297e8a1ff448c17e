# Several clients: a shared variable, a narrow view, explicit placement, device filters, and a move to a new cluster.
cluster:
  jobs: {worker: {1: auto, 2: auto}, ps: 2}
steps:
  - variable: {name: mine, value: 1.5, task: ps:0, shared_name: weight}
  - connect: {name: worker:0, tasks: [ps:0]}
  - variable: {name: yours, task: ps:0, shared_name: weight}
  - assign_add: {name: yours, value: 1}
  - tensor: {name: out_of_sight, value: 1, task: ps:1}
    raises: INVALID_ARGUMENT
  - close
  - use: client:0
  - expect: {name: mine, value: 2.5}

  - connect: {explicit_placement: true}
  - tensor: {name: x, value: 2.0, task: ps:0}
  - op: {name: y, type: Square, inputs: [x], task: ps:1}
    raises: INVALID_ARGUMENT

  - connect: {device_filters: {worker: [ps], ps: [worker]}}
  - function:
      name: on_first_ps
      steps:
        - op: {name: now, type: Timestamp, task: ps:0}
      outputs: [now]
  - call: {function: on_first_ps, task: worker:1}
  - call: {function: on_first_ps, task: ps:1}
    raises: INVALID_ARGUMENT

  - use: client:0
  - switch: {jobs: {trainer: 1}}
  - is_alive: trainer:0
  - read: mine
    raises: FAILED_PRECONDITION
