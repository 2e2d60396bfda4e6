POST /v1/chat/completions:
  summary: Answer a conversation
  about: |
    The model `default` is the first that the daemon serves. A technique is any inferlet whose `main`
    takes `messages`, and `inferlet_args` gives its other arguments. A parameter that would change
    the result but is not supported, such as an image, is refused.
  answers: {200: "The answer. With `stream`, its chunks and then `[DONE]`."}
  examples:
    plain:
      summary: An answer
      body:
        model: default
        messages: &question [{role: user, content: "What is the capital of France?"}]
        max_tokens: 16
        temperature: 0
      answer:
        id: chatcmpl-3414175a96ae59310fdbfe05
        object: chat.completion
        created: 1798802319
        model: default
        choices:
          - index: 0
            message: {role: assistant, content: The capital of France is Paris., refusal: null}
            logprobs: null
            finish_reason: stop
        usage:
          prompt_tokens: 37
          completion_tokens: 8
          total_tokens: 45
          prompt_tokens_details: {cached_tokens: 32}
    stream:
      summary: A stream
      body: {model: default, messages: *question, max_tokens: 3, temperature: 0, stream: true}
      answer: |
        data: {"id": "chatcmpl-2d4bfa7fc3aab88c0191115c", "object": "chat.completion.chunk", "created": 1798802320, "model": "default", "choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}, "logprobs": null, "finish_reason": null}]}

        data: {"id": "chatcmpl-2d4bfa7fc3aab88c0191115c", "object": "chat.completion.chunk", "created": 1798802320, "model": "default", "choices": [{"index": 0, "delta": {"content": "The"}, "logprobs": null, "finish_reason": null}]}

        data: {"id": "chatcmpl-2d4bfa7fc3aab88c0191115c", "object": "chat.completion.chunk", "created": 1798802320, "model": "default", "choices": [{"index": 0, "delta": {"content": " capital"}, "logprobs": null, "finish_reason": null}]}

        data: {"id": "chatcmpl-2d4bfa7fc3aab88c0191115c", "object": "chat.completion.chunk", "created": 1798802320, "model": "default", "choices": [{"index": 0, "delta": {"content": " of"}, "logprobs": null, "finish_reason": null}]}

        data: {"id": "chatcmpl-2d4bfa7fc3aab88c0191115c", "object": "chat.completion.chunk", "created": 1798802320, "model": "default", "choices": [{"index": 0, "delta": {}, "logprobs": null, "finish_reason": "length"}]}

        data: [DONE]
    schema:
      summary: JSON that fits a schema
      body:
        model: default
        messages: [{role: user, content: "Is Paris in France? Answer in JSON."}]
        max_tokens: 32
        temperature: 0
        response_format:
          type: json_schema
          json_schema:
            name: verdict
            schema:
              type: object
              properties: {answer: {type: boolean}}
              required: [answer]
              additionalProperties: false
      answer:
        id: chatcmpl-54854565a325a8f781721596
        object: chat.completion
        created: 1798802320
        model: default
        choices:
          - index: 0
            message: {role: assistant, content: '{"answer": true}', refusal: null}
            logprobs: null
            finish_reason: stop
        usage:
          prompt_tokens: 39
          completion_tokens: 6
          total_tokens: 45
          prompt_tokens_details: {cached_tokens: 16}
    technique:
      summary: A technique
      body: {model: best-of-n@default, messages: *question, max_tokens: 16, seed: 1, inferlet_args: {n: 2}}
      answer:
        id: chatcmpl-0737a1c531a36c1b50446a2a
        object: chat.completion
        created: 1798802320
        model: best-of-n@default
        choices:
          - index: 0
            message: {role: assistant, content: 'The capital of France is Paris, a city that has been a beacon
                of culture', refusal: null}
            logprobs: null
            finish_reason: stop
        usage:
          prompt_tokens: 37
          completion_tokens: 32
          total_tokens: 69
          prompt_tokens_details: {cached_tokens: 32}
  errors: &generating
    [bad-parameter, too-long, no-model, too-large, too-many-runs, raised, stopped, timed-out]

POST /v1/completions:
  summary: Continue a text
  about: No chat template is applied. `echo` with `logprobs` scores the prompt, also with `max_tokens` 0.
  answers: {200: "The continuations. With `stream`, their chunks and then `[DONE]`."}
  examples:
    plain:
      summary: A continuation
      body: {model: default, prompt: Once upon a time, max_tokens: 8, temperature: 0}
      answer:
        id: cmpl-925347b2f8161c5401a10d49
        object: text_completion
        created: 1798802321
        model: default
        choices:
          - {index: 0, text: ', I was a young man, a', logprobs: null, finish_reason: length}
        usage:
          prompt_tokens: 4
          completion_tokens: 8
          total_tokens: 12
          prompt_tokens_details: {cached_tokens: 0}
    stream:
      summary: A stream
      body: {model: default, prompt: Once upon a time, max_tokens: 3, temperature: 0, stream: true}
      answer: |
        data: {"id": "cmpl-d3863cbe43cd1f1ac641e582", "object": "text_completion", "created": 1798802321, "model": "default", "choices": [{"index": 0, "text": ",", "logprobs": null, "finish_reason": null}]}

        data: {"id": "cmpl-d3863cbe43cd1f1ac641e582", "object": "text_completion", "created": 1798802321, "model": "default", "choices": [{"index": 0, "text": " I", "logprobs": null, "finish_reason": null}]}

        data: {"id": "cmpl-d3863cbe43cd1f1ac641e582", "object": "text_completion", "created": 1798802321, "model": "default", "choices": [{"index": 0, "text": " was", "logprobs": null, "finish_reason": null}]}

        data: {"id": "cmpl-d3863cbe43cd1f1ac641e582", "object": "text_completion", "created": 1798802321, "model": "default", "choices": [{"index": 0, "text": "", "logprobs": null, "finish_reason": "length"}]}

        data: [DONE]
  errors: *generating

POST /v1/embeddings:
  summary: Embed texts
  about: They come from the model's hidden states, and have its hidden size.
  answers: {200: One vector for each input.}
  examples:
    plain:
      summary: One text
      body: {model: default, input: The sky is blue.}
      answer:
        object: list
        model: default
        data:
          - object: embedding
            index: 0
            embedding: [-0.0434, -0.0285, 0.006, 0.007]
        usage: {prompt_tokens: 5, total_tokens: 5}
  errors: *generating

GET /v1/models:
  summary: List models
  about: Each `id` can be the `model` of a request. Anthropic's clients can read this list too.
  answers: {200: The models.}
  examples:
    plain:
      summary: One model
      answer:
        object: list
        data:
          - {id: HuggingFaceTB/SmolLM2-135M-Instruct, object: model, created: 1798802269, owned_by: tartlet,
            type: model, display_name: HuggingFaceTB/SmolLM2-135M-Instruct, created_at: '2027-01-01T11:17:49+00:00',
            lifecycle: active}
          - {id: best-of-n@HuggingFaceTB/SmolLM2-135M-Instruct, object: model, created: 1798802269, owned_by: tartlet,
            type: model, display_name: best-of-n@HuggingFaceTB/SmolLM2-135M-Instruct, created_at: '2027-01-01T11:17:49+00:00',
            lifecycle: active}
        has_more: false
  errors: [damaged-data]

GET /v1/models/{name}:
  summary: Describe a model
  about: The name may have slashes, an adapter and a technique.
  parameters:
    name: {description: "An `id` from `GET /v1/models`, or `default`.", example: default}
  answers: {200: The model.}
  examples:
    plain:
      summary: The first model
      answer: {id: default, object: model, created: 1798802269, owned_by: tartlet, type: model, display_name: default,
        created_at: '2027-01-01T11:17:49+00:00', lifecycle: active}
  errors: [bad-model, no-model, damaged-data]

POST /v1/responses:
  summary: Answer a conversation, and store it
  about: |
    To go on, give the answer's `id` as `previous_response_id`, with only the new `input`. Unless
    `store` is false, a response is kept for 30 days (`--response-ttl`), or until the tenant's space is full.
  answers: {200: "The response. With `stream`, typed events, of which the last holds it whole."}
  examples:
    plain:
      summary: An answer
      body: {model: default, input: "What is the capital of France?", max_output_tokens: 16, temperature: 0}
      answer: &response
        model: default
        temperature: 0.0
        top_p: 1
        instructions: null
        previous_response_id: null
        store: true
        metadata: {}
        max_output_tokens: 16
        tools: []
        tool_choice: auto
        parallel_tool_calls: true
        text:
          format: {type: text}
          verbosity: null
        top_logprobs: 0
        truncation: disabled
        background: false
        reasoning: {effort: null, summary: null}
        id: resp_a30b78ad62e081c04be480d2f1036bb73d3a90dd
        object: response
        created_at: 1798802321
        completed_at: 1798802321
        status: completed
        error: null
        incomplete_details: null
        output:
          - id: msg_a30b78ad62e081c04be480d2f1036bb73d3a90dd_0
            status: completed
            type: message
            role: assistant
            content:
              - type: output_text
                text: The capital of France is Paris.
                annotations: []
                logprobs: []
        usage:
          input_tokens: 37
          input_tokens_details: {cached_tokens: 32, cache_write_tokens: 0}
          output_tokens: 8
          output_tokens_details: {reasoning_tokens: 0}
          total_tokens: 45
    stream:
      summary: A stream
      body: {model: default, input: "What is the capital of France?", max_output_tokens: 3, temperature: 0, stream: true}
      answer: |
        event: response.created
        data: {"type": "response.created", "sequence_number": 0, "response": {"model": "default", "temperature": 0.0, "top_p": 1, "instructions": null, "previous_response_id": null, "store": true, "metadata": {}, "max_output_tokens": 3, "tools": [], "tool_choice": "auto", "parallel_tool_calls": true, "text": {"format": {"type": "text"}, "verbosity": null}, "top_logprobs": 0, "truncation": "disabled", "background": false, "reasoning": {"effort": null, "summary": null}, "id": "resp_7a1ab7c205a8e64bb1c384930570d2651da91f48", "object": "response", "created_at": 1798802321, "completed_at": null, "status": "in_progress", "error": null, "incomplete_details": null, "output": [], "usage": null}}

        event: response.in_progress
        data: {"type": "response.in_progress", "sequence_number": 1, "response": {"model": "default", "temperature": 0.0, "top_p": 1, "instructions": null, "previous_response_id": null, "store": true, "metadata": {}, "max_output_tokens": 3, "tools": [], "tool_choice": "auto", "parallel_tool_calls": true, "text": {"format": {"type": "text"}, "verbosity": null}, "top_logprobs": 0, "truncation": "disabled", "background": false, "reasoning": {"effort": null, "summary": null}, "id": "resp_7a1ab7c205a8e64bb1c384930570d2651da91f48", "object": "response", "created_at": 1798802321, "completed_at": null, "status": "in_progress", "error": null, "incomplete_details": null, "output": [], "usage": null}}

        event: response.output_item.added
        data: {"type": "response.output_item.added", "sequence_number": 2, "output_index": 0, "item": {"id": "msg_7a1ab7c205a8e64bb1c384930570d2651da91f48_0", "status": "in_progress", "type": "message", "role": "assistant", "content": []}}

        event: response.content_part.added
        data: {"type": "response.content_part.added", "sequence_number": 3, "item_id": "msg_7a1ab7c205a8e64bb1c384930570d2651da91f48_0", "output_index": 0, "content_index": 0, "part": {"type": "output_text", "text": "", "annotations": [], "logprobs": []}}

        event: response.output_text.delta
        data: {"type": "response.output_text.delta", "sequence_number": 4, "item_id": "msg_7a1ab7c205a8e64bb1c384930570d2651da91f48_0", "output_index": 0, "content_index": 0, "delta": "The", "logprobs": []}

        event: response.output_text.delta
        data: {"type": "response.output_text.delta", "sequence_number": 5, "item_id": "msg_7a1ab7c205a8e64bb1c384930570d2651da91f48_0", "output_index": 0, "content_index": 0, "delta": " capital", "logprobs": []}

        event: response.output_text.delta
        data: {"type": "response.output_text.delta", "sequence_number": 6, "item_id": "msg_7a1ab7c205a8e64bb1c384930570d2651da91f48_0", "output_index": 0, "content_index": 0, "delta": " of", "logprobs": []}

        event: response.output_text.done
        data: {"type": "response.output_text.done", "sequence_number": 7, "item_id": "msg_7a1ab7c205a8e64bb1c384930570d2651da91f48_0", "output_index": 0, "content_index": 0, "text": "The capital of", "logprobs": []}

        event: response.content_part.done
        data: {"type": "response.content_part.done", "sequence_number": 8, "item_id": "msg_7a1ab7c205a8e64bb1c384930570d2651da91f48_0", "output_index": 0, "content_index": 0, "part": {"type": "output_text", "text": "The capital of", "annotations": [], "logprobs": []}}

        event: response.output_item.done
        data: {"type": "response.output_item.done", "sequence_number": 9, "output_index": 0, "item": {"id": "msg_7a1ab7c205a8e64bb1c384930570d2651da91f48_0", "status": "incomplete", "type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "The capital of", "annotations": [], "logprobs": []}]}}

        event: response.incomplete
        data: {"type": "response.incomplete", "sequence_number": 10, "response": {"model": "default", "temperature": 0.0, "top_p": 1, "instructions": null, "previous_response_id": null, "store": true, "metadata": {}, "max_output_tokens": 3, "tools": [], "tool_choice": "auto", "parallel_tool_calls": true, "text": {"format": {"type": "text"}, "verbosity": null}, "top_logprobs": 0, "truncation": "disabled", "background": false, "reasoning": {"effort": null, "summary": null}, "id": "resp_7a1ab7c205a8e64bb1c384930570d2651da91f48", "object": "response", "created_at": 1798802321, "completed_at": null, "status": "incomplete", "error": null, "incomplete_details": {"reason": "max_output_tokens"}, "output": [{"id": "msg_7a1ab7c205a8e64bb1c384930570d2651da91f48_0", "status": "incomplete", "type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "The capital of", "annotations": [], "logprobs": []}]}], "usage": {"input_tokens": 37, "input_tokens_details": {"cached_tokens": 32, "cache_write_tokens": 0}, "output_tokens": 3, "output_tokens_details": {"reasoning_tokens": 0}, "total_tokens": 40}}}
  errors:
    [bad-parameter, too-long, no-model, no-response, too-large, too-many-runs, raised, stopped, timed-out]

POST /v1/responses/input_tokens:
  summary: Count a request's tokens
  about: It takes the body of `POST /v1/responses`, and generates nothing.
  answers: {200: The count.}
  examples:
    plain:
      summary: A question
      body: {model: default, input: "What is the capital of France?"}
      answer: {object: response.input_tokens, input_tokens: 37}
  errors: [bad-parameter, no-model, no-response, too-large, too-many-runs, raised, stopped, timed-out]

GET /v1/responses/{id}:
  summary: Read a stored response
  about: It is what `POST /v1/responses` answered.
  parameters:
    id: &id {description: "The `id` that `POST /v1/responses` answered.", example: resp_3f9c2a7be1d04c58}
    stream: {description: Only false.}
  answers: {200: The response.}
  examples:
    plain:
      summary: An answer
      answer: *response
  errors: [no-events, no-response, damaged-data]

DELETE /v1/responses/{id}:
  summary: Delete a stored response
  about: It can no longer be read, or be a `previous_response_id`.
  parameters: {id: *id}
  answers: {200: It is deleted.}
  examples:
    plain:
      summary: Deleted
      answer: {id: resp_5756c7a51d890c597d2db879134935dbd6add851, object: response.deleted, deleted: true}
  errors: [no-response, damaged-data]

GET /v1/responses/{id}/input_items:
  summary: List a response's input
  about: They come a page at a time.
  parameters:
    id: *id
    after: {description: Start after the item with this id.}
    limit: {description: The most items in the page.}
    order: {description: "`desc` has the newest first."}
  answers: {200: A page of items.}
  examples:
    plain:
      summary: One question
      answer:
        object: list
        data:
          - type: message
            status: completed
            role: user
            content:
              - {text: 'What is the capital of France?', type: input_text}
            id: in_6866d60418739779a37e5bb1e9f27b7da6c3b56f_0
        has_more: false
        first_id: in_6866d60418739779a37e5bb1e9f27b7da6c3b56f_0
        last_id: in_6866d60418739779a37e5bb1e9f27b7da6c3b56f_0
  errors: [bad-page, no-response, damaged-data]

POST /tokenize:
  summary: Turn text into tokens
  about: In vLLM's form. Give either `prompt` or `messages`.
  answers: {200: The tokens.}
  examples:
    plain:
      summary: A text
      body: {prompt: "Hello, world!", return_token_strs: true}
      answer:
        count: 4
        max_model_len: 8192
        tokens: [19556, 28, 905, 17]
        token_strs: [Hello, ',', ' world', '!']
  errors: &tokenizing [bad-parameter, no-model, too-large, too-many-runs, raised, stopped, timed-out]

POST /detokenize:
  summary: Turn tokens into text
  about: In vLLM's form. `POST /tokenize` gives the ids, which differ from model to model.
  answers: {200: The text.}
  examples:
    plain:
      summary: Three tokens
      body: {tokens: [56, 89, 17]}
      answer: {prompt: Hi!}
  errors: *tokenizing
