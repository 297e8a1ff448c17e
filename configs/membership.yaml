# Tasks come and go, and the survivors keep their variables.
cluster:
  jobs: {worker: 2, ps: 1}
steps:
  - variable: {name: v, value: [1, 2], task: ps:0}
  - add: worker
  - copy: {name: t, source: v, task: worker:2}
  - expect: {name: t, value: [1, 2], task: worker:2}

  - kill: {task: worker:0, signal: TERM}
  - is_alive: {task: worker:0, expect: false}
  - replace: worker:2
  - read: t
    raises: FAILED_PRECONDITION
  - restart: worker:0
  - remove: worker:1
  - tensor: {name: nowhere, value: 1, task: worker:1}
    raises: INVALID_ARGUMENT

  - op: {name: doubled, type: Mul, inputs: [v, 2], task: worker:0}
  - expect: {name: doubled, value: [2, 4], task: worker:0}
