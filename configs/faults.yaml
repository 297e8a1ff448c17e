# Every kind of fault, and the same client working after each. Network faults turn the proxy on.
cluster:
  jobs: {worker: 2, ps: 1}
steps:
  - variable: {name: v, value: 1.0, task: ps:0}

  - pause: ps:0
  - read: v
    timeout: 200ms
    raises: DEADLINE_EXCEEDED
  - resume: ps:0

  - partition: [worker:0, ps:0]
  - copy: {name: blocked, source: v, task: worker:0}
    raises: UNAVAILABLE
  - copy: {name: fine, source: v, task: worker:1}
  - heal

  - black_hole: [client:0, ps:0]
  - read: v
    timeout: 200ms
    raises: DEADLINE_EXCEEDED
  - heal

  - delay: {name: slow, source: client:0, target: ps, seconds: 20ms, jitter: 5ms}
  - limit_bandwidth: {source: ps:0, target: worker, bytes_per_second: 1MB}
  - assign: {name: v, value: 4}
  - assign_sub: {name: v, value: 2}
  - undo: slow
  - reset_connections: [client:0, ps:0]

  - fail_rpc: {task: ps:0, method: RecvTensor, code: RESOURCE_EXHAUSTED, times: 1}
  - read: v
    raises: RESOURCE_EXHAUSTED

  - function:
      name: get
      steps:
        - read: {name: value, source: v}
      outputs: [value]
  - fail_kernel: {task: ps:0, node: value, code: UNIMPLEMENTED}
  - call: {function: get}
    raises: UNIMPLEMENTED
  - undo
  - call: {name: result, function: get}
  - expect: {name: result, value: 2.0}
