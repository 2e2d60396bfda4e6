GET /v1/snapshots:
  summary: List snapshots
  about: |
    An inferlet makes one with `await context.save(NAME)`. To get the examples' `greeting`, send
    `PUT /v1/inferlets/hello`, and then *Your upload* of `POST /v1/runs`.
  answers: {200: The snapshots.}
  examples:
    plain:
      summary: After hello has run
      answer:
        snapshots:
          - {name: greeting, bytes: 1089439, saved_at: 1798802322.1832, model: HuggingFaceTB/SmolLM2-135M-Instruct,
            tokens: 47}

GET /v1/snapshots/{name}:
  summary: Export a snapshot
  about: Another daemon with the same model can import it.
  parameters: &saved
    name: {description: "A name from `GET /v1/snapshots`, which says how to make one.", example: greeting}
  answers: {200: "A safetensors file, with the tokens and their KV."}
  errors: [bad-name, no-snapshot]

PUT /v1/snapshots/{name}:
  summary: Import a snapshot
  about: It replaces any snapshot of that name.
  parameters:
    name: {description: What inferlets will load it by., example: greeting}
  body: The file that `GET /v1/snapshots/{name}` gave. With curl, `--data-binary @FILE`.
  answers: {200: It is stored.}
  examples:
    plain:
      summary: The file of greeting
      answer: {name: greeting, bytes: 1089439, saved_at: 1798802322.3929, model: HuggingFaceTB/SmolLM2-135M-Instruct,
        tokens: 47}
  errors: [bad-name, no-snapshot-space, damaged-snapshot]

DELETE /v1/snapshots/{name}:
  summary: Remove a snapshot
  about: Its space is free at once.
  parameters: *saved
  answers: {204: It is removed.}
  errors: [bad-name, no-snapshot]
