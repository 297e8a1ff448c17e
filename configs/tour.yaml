# A tour: remote tensors, a function across tasks, a failing graph pass, and a task that dies and comes back.
cluster:
  jobs: {worker: 2, ps: 1}
steps:
  - tensor: {name: m, value: [[1.0, 2.0], [3.0, 4.0]], task: worker:0}
  - op: {name: p, type: MatMul, inputs: [m, m], task: worker:1}
  - copy: {name: q, source: p, task: ps:0}
  - expect: {name: q, value: [[7, 10], [15, 22]], task: ps:0}

  - variable: {name: v, value: 2.0, task: ps:0}
  - function:
      name: double
      inputs: [variable]
      steps:
        - read: {name: x, source: variable}
        - op: {name: y, type: AddV2, inputs: [x, x], task: worker:1}
      outputs: [y]
  - call: {name: four, function: double, inputs: [v]}
  - expect: {name: four, value: 4.0, task: worker:1}

  - fail_graph_pass: {task: ps:0, code: INTERNAL, message: boom}
  - call: {function: double, inputs: [v]}
    raises: INTERNAL
  - undo

  - kill: ps:0
  - read: v
    raises: UNAVAILABLE
  - restart: ps:0
  - read: v
    raises: FAILED_PRECONDITION
  - read: p
