description: |
  Tartlet serves language models to *inferlets*: small programs that run in a sandbox beside the
  model. It also answers OpenAI's and Anthropic's clients.

  **Your first request**

  1. If this daemon has keys, press **Authorize** and enter yours. This page forgets it on a reload.
     An operator makes one with `tartlet keys create TENANT`.
  2. Open `POST /v1/runs`, and press **Execute**. You get the answer, and the request as `curl`.

  A key goes in either header: `Authorization: Bearer KEY` or `x-api-key: KEY`.

  Each example works as it stands, unless its route says what must come first. The answers shown are
  SmolLM2-135M-Instruct's, with long lists cut short. This page shows a stream once it has ended;
  `curl -N` shows it as it comes. Besides the errors that a route lists, a fault in the daemon itself
  is a 500 of the same shape.

# Each has its operations in routes/.
tags:
  - {name: Runs, description: "Start an inferlet, follow it, talk to it and end it"}
  - {name: Inferlets, description: "The library, and your own programs"}
  - {name: OpenAI, description: "For OpenAI's clients, with /v1 as the base URL"}
  - {name: Anthropic, description: "For Anthropic's clients, with the daemon's address as the base URL"}
  - {name: Snapshots, description: "Contexts that inferlets have saved, with their KV"}
  - {name: Training, description: LoRA adapters and new weights}
  - {name: Daemon, description: "Status, health and metrics"}

securitySchemes:
  key:
    type: http
    scheme: bearer
    description: "Sent as `Authorization: Bearer KEY`. One of the two headers is enough."
  x-api-key:
    type: apiKey
    in: header
    name: x-api-key
    description: "The same key, sent as `x-api-key: KEY`, as Anthropic's clients do."
