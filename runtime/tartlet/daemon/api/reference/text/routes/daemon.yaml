GET /v1/status:
  summary: See the models and the workers
  about: On a cluster, each model and worker also names its `replica`.
  parameters:
    check: {description: "Also give each model's `problems`, which should be none."}
  answers: {200: The status.}
  examples:
    plain:
      summary: One model
      answer:
        version: 0.1.0
        tenant: default
        draining: false
        models:
          - name: HuggingFaceTB/SmolLM2-135M-Instruct
            state: ready
            backend_pid: 10244
            restarts: 0
            device: cpu
            dtype: bfloat16
            kernels: numba
            pages: {total: 256, free: 250, cached: 6, in_use: 0, swapped: 0}
            sequences: {idle: 1, queued: 0, active: 0}
            steps: 166
            computed_tokens: 329
            weights_version: 0
        workers:
          - {pid: 10246, runs: 1}
  errors: [bad-check]

GET /health:
  summary: Ask whether it is ready
  about: For load balancers. It needs no key.
  answers: {200: It is ready., 503: "It is starting, stopping or broken."}
  examples:
    plain: {summary: Ready, answer: {status: ok}}
    unavailable: {summary: Not ready, status: 503, answer: {status: unavailable}}
  errors: [foreign-page]

GET /metrics:
  summary: Read the metrics
  about: Runs, refusals, KV pages, tokens and latencies. An operator's key also gets each tenant's.
  answers: {200: Prometheus's text format.}
  examples:
    plain:
      summary: The first lines
      answer: |
        # HELP tartlet_backend_up Whether the backend answers.
        # TYPE tartlet_backend_up gauge
        tartlet_backend_up{model="HuggingFaceTB/SmolLM2-135M-Instruct"} 1.0
        # HELP tartlet_backend_restarts_total Backends that were lost.
        # TYPE tartlet_backend_restarts_total counter
        tartlet_backend_restarts_total{model="HuggingFaceTB/SmolLM2-135M-Instruct"} 0.0
        # HELP tartlet_workers Workers that take runs.
        # TYPE tartlet_workers gauge
        tartlet_workers 1.0
