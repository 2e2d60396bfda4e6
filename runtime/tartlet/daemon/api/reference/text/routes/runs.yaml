POST /v1/runs:
  summary: Run an inferlet
  about: |
    `GET /v1/inferlets` lists what can be run. A run that starts answers 200 even if it then fails,
    as with wrong `args`: look for `error`.

    With `stream`, each event is `{"type", "value"}`. The types are `started`, `output` (what it
    emitted), `log` (what it printed), `receiving` (it waits for a message), `trace`, `usage`, and
    last `result` or `error`. Ignore types that you don't know.

    The example *Your upload* needs `PUT /v1/inferlets/hello` first.
  answers:
    200: The run has ended. With `stream`, its events as they come.
    202: With `detach` and no `stream`, the run has started.
  examples:
    plain:
      summary: An answer
      body: {inferlet: chat, args: {prompt: "What is the capital of France?", max_tokens: 16}}
      answer:
        id: 936c6cfd86c5
        usage: {computed_tokens: 44, cached_tokens: 0, generated_tokens: 8}
        result: The capital of France is Paris.
    stream:
      summary: A stream
      body: {inferlet: completion, args: {prompt: Once upon a time, max_tokens: 3}, stream: true}
      answer: |
        id: 1
        data: {"type": "started", "value": "392853147644"}

        id: 2
        data: {"type": "output", "value": ","}

        id: 3
        data: {"type": "output", "value": " I"}

        id: 4
        data: {"type": "output", "value": " was"}

        id: 5
        data: {"type": "usage", "value": {"computed_tokens": 6, "cached_tokens": 0, "generated_tokens": 3}}

        id: 6
        data: {"type": "result", "value": ", I was"}
    detached:
      summary: A detached conversation
      body: {inferlet: chat, args: {max_tokens: 16}, detach: true, timeout: 600}
      status: 202
      answer: {id: 07fde6cb566c}
    upload:
      summary: Your upload
      body: {inferlet: hello, args: {name: Ada}}
      answer:
        id: 43d83afe2f16
        usage: {computed_tokens: 31, cached_tokens: 16, generated_tokens: 12}
        result: Hello, Ada! How can I assist you today?
    failing:
      summary: A run that fails
      body: {inferlet: completion, args: {}}
      answer:
        id: 203a924da822
        usage: {computed_tokens: 0, cached_tokens: 0, generated_tokens: 0}
        error: {kind: bad-arguments, message: the inferlet needs the argument 'prompt'.}
  errors: [bad-run, no-inferlet, no-served-model, too-large, damaged-uploads, too-many-runs, stopped]

GET /v1/runs:
  summary: List runs
  about: Only the tenant's own, with the children that they spawned.
  parameters:
    all: {description: Also those that ended lately., example: true}
  answers: {200: The runs.}
  examples:
    plain:
      summary: After one run
      answer:
        runs:
          - {id: 936c6cfd86c5, inferlet: chat, parent: null, state: done, detached: false, started_at: 1798802318.8091,
            ended_at: 1798802318.9395}
  errors: [bad-query]

GET /v1/runs/{id}:
  summary: Describe a run
  about: It answers at once. To wait for the end, read the run's events.
  parameters: &any-run
    id: &id {description: "The `id` that `POST /v1/runs` answered.", example: 936c6cfd86c5}
  answers: {200: The run.}
  examples:
    plain:
      summary: One that has ended
      answer:
        id: 890f8adceab5
        inferlet: chat
        parent: null
        state: done
        detached: false
        started_at: 1798802319.3218
        ended_at: 1798802319.4296
        usage: {computed_tokens: 12, cached_tokens: 32, generated_tokens: 8}
        result: The capital of France is Paris.
  errors: [no-run]

DELETE /v1/runs/{id}:
  summary: End a run
  about: It fails with the kind `cancelled`. A run that has ended already stays as it is.
  parameters: &waiting-run
    id:
      <<: *id
      description: The `id` that `POST /v1/runs` answered, as for its example *A detached conversation*.
  answers: {204: The run has ended.}
  errors: [no-run]

GET /v1/runs/{id}/events:
  summary: Read a run's events
  about: They are those of `POST /v1/runs` with `stream`, and are kept from the run's start.
  parameters:
    <<: *any-run
    follow: {description: "Wait for more events, until the run ends.", example: false}
    last-event-id: {description: "Wins over `cursor`. An `EventSource` sends it when it reconnects."}
  answers: {200: The events.}
  examples:
    plain:
      summary: Of one that has ended
      answer: |
        id: 1
        data: {"type": "started", "value": "2d8ad0fb2175"}

        id: 2
        data: {"type": "output", "value": "The"}

        id: 3
        data: {"type": "output", "value": " capital"}

        id: 4
        data: {"type": "output", "value": " of"}

        id: 5
        data: {"type": "output", "value": " France"}

        id: 6
        data: {"type": "output", "value": " is"}

        id: 7
        data: {"type": "output", "value": " Paris"}

        id: 8
        data: {"type": "output", "value": "."}

        id: 9
        data: {"type": "usage", "value": {"computed_tokens": 12, "cached_tokens": 32, "generated_tokens": 8}}

        id: 10
        data: {"type": "result", "value": "The capital of France is Paris."}
  errors: [bad-cursor, no-run]

POST /v1/runs/{id}/input:
  summary: Send a run a message
  about: The inferlet gets it from `receive()`. What it then emits is in the run's events.
  parameters: *waiting-run
  body: The message. `chat` takes a string.
  answers: {204: The message is on its way.}
  examples:
    plain: {summary: A question for chat, body: "What is the capital of France?"}
  errors: [bad-message, no-run, input-closed, too-large]

DELETE /v1/runs/{id}/input:
  summary: Close a run's input
  about: After the messages that were sent, `receive()` gives `None`. `chat` then ends.
  parameters: *waiting-run
  answers: {204: The input is closed.}
  errors: [no-run]

POST /v1/runs/{id}/detach:
  summary: Detach a run
  about: For one that was started without `detach`. A stream's first event has the id.
  parameters: *waiting-run
  answers: {204: The run is detached.}
  errors: [no-run]
