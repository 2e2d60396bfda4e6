POST /v1/messages:
  summary: Answer a conversation
  about: |
    The model `default` is the first that the daemon serves. The header `anthropic-version` is not needed.
  answers: {200: "The message. With `stream`, typed events from `message_start` to `message_stop`."}
  examples:
    plain:
      summary: An answer
      body:
        model: default
        messages: &question [{role: user, content: "What is the capital of France?"}]
        max_tokens: 16
        temperature: 0
      answer:
        id: msg_2a9a5877d71d01f9ede081f1
        type: message
        role: assistant
        model: default
        content:
          - {type: text, text: The capital of France is Paris.}
        stop_reason: end_turn
        stop_sequence: null
        usage: {input_tokens: 5, cache_read_input_tokens: 32, cache_creation_input_tokens: 0, output_tokens: 8}
    stream:
      summary: A stream
      body: {model: default, messages: *question, max_tokens: 3, temperature: 0, stream: true}
      answer: |
        event: message_start
        data: {"type": "message_start", "message": {"id": "msg_455cae8bdef8aadd37931222", "type": "message", "role": "assistant", "model": "default", "content": [], "stop_reason": null, "stop_sequence": null, "usage": {"input_tokens": 37, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 0, "output_tokens": 0}}}

        event: content_block_start
        data: {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}

        event: content_block_delta
        data: {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "The"}}

        event: content_block_delta
        data: {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": " capital"}}

        event: content_block_delta
        data: {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": " of"}}

        event: content_block_stop
        data: {"type": "content_block_stop", "index": 0}

        event: message_delta
        data: {"type": "message_delta", "delta": {"stop_reason": "max_tokens", "stop_sequence": null}, "usage": {"input_tokens": 5, "cache_read_input_tokens": 32, "cache_creation_input_tokens": 0, "output_tokens": 3}}

        event: message_stop
        data: {"type": "message_stop"}
  errors: [bad-parameter, too-long, no-model, too-large, too-many-runs, raised, stopped, timed-out]

POST /v1/messages/count_tokens:
  summary: Count a request's tokens
  about: It takes the body of `POST /v1/messages`, where `max_tokens` may be left out, and generates nothing.
  answers: {200: The count.}
  examples:
    plain:
      summary: A question
      body: {model: default, messages: *question}
      answer: {input_tokens: 37}
  errors: [bad-parameter, no-model, too-large, too-many-runs, raised, stopped, timed-out]
