# A parallel device: each op runs on every task's own part.
cluster:
  jobs: {worker: 2}
steps:
  - parallel: {name: x, tasks: worker, inputs: [3.0, -2.0]}
  - op: {name: squares, type: Square, inputs: [x]}
  - all_reduce: {name: total, source: squares}
  - unpack: {name: [first, second], source: total}
  - expect: {name: first, value: 13, task: worker:0}
  - expect: {name: second, value: 13, task: worker:1}

  - op: {name: positive, type: Greater, inputs: [x, 0]}
  - op: {type: Assert, inputs: [positive, x]}
    raises: INVALID_ARGUMENT
