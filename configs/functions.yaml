# Functions: called from any task, loaded from a file, given packed variables, cancelled and removed.
cluster:
  jobs: {worker: 3}
steps:
  - variable: {name: total, value: 0.0, task: worker:2}
  - function:
      name: accumulate
      inputs: [x]
      attributes: {purpose: example}
      steps:
        - op: {name: squared, type: Square, inputs: [x], task: worker:1}
        - assign_add: {name: total, source: squared}
        - read: {name: now, source: total}
      outputs: [now]
  - call: {name: a, function: accumulate, inputs: [3.0]}
  - call: {name: b, function: accumulate, inputs: [4.0], task: worker:0}
  - expect: {name: b, value: 25, task: worker:2}

  - function: {name: negate, file: negate.pbtxt}
  - call: {name: c, function: negate, inputs: [b], task: worker:1}
  - expect: {name: c, value: -25, task: worker:1}
  - functions: [accumulate, negate]
  - remove_function: negate
  - functions: [accumulate]

  - variable: {name: other, value: 5.0, task: worker:0}
  - pack: {name: both, inputs: [total, other]}
  - function:
      name: sum_parts
      inputs: [packed]
      steps:
        - read: {name: first, source: packed, task: worker:2}
        - read: {name: second, source: packed, task: worker:0}
        - op: {name: sum, type: AddV2, inputs: [first, second]}
      outputs: [sum]
  - call: {name: d, function: sum_parts, inputs: [both]}
  - expect: {name: d, value: 30}

  - op: {name: queue, type: FIFOQueueV2, task: worker:1, attrs: {component_types: [float32]}}
  - function:
      name: take
      steps:
        - op: {name: item, type: QueueDequeueV2, inputs: [queue], attrs: {component_types: [float32]}}
      outputs: [item]
  - call: {name: never, function: take}
    background: true
  - cancel: never
  - read: never
    raises: CANCELLED

  - op_info: {type: QueueDequeueV2, stateful: true}
  - dlpack: {name: e, source: d, task: worker:1}
  - expect: {name: e, value: 30, task: worker:1}
