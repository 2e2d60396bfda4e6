# By schema, what its fields mean. A description in the code comes first.

RunRequest:
  args: The arguments of the inferlet's `main`. `GET /v1/inferlets/{name}` has their schema.
  priority: Higher goes first among the tenant's runs.
Started: &started
  id: The run's id.
Ending: &ending
  <<: *started
  usage: Once it has ended, its tokens, summed over all forks.
  result: What `main` returned, if it did.
  error: Why it failed, if it did.
Run:
  <<: *ending
  inferlet: The inferlet's name.
  parent: The id of the run that spawned it.
  state: "`done` has a `result`, and `failed` an `error`."
  detached: Whether it outlives the connection that started it.
  started_at: Unix time.
  ended_at: Unix time, or null while it runs.
Runs:
  runs: The oldest first, without usage, result or error.
Usage:
  computed_tokens: Tokens that went through the model.
  cached_tokens: Tokens that came from the prefix cache.
  generated_tokens: Tokens that were sampled.
Failure:
  kind: For programs, such as `not-found`, `bad-arguments`, `timeout`, or `failed` if the inferlet raised.
  message: For people. Its words may change.
  traceback: The inferlet's, if it raised.
Refusal: &refusal
  error: Why the request was refused.

Inferlet:
  name: Runs its newest version.
  digest: A hash of its content.
  ref: Runs exactly this version, as the `inferlet` of a run.
  origin: "`upload`, `library` or `unnamed`."
  summary: The first line of its docstring.
  description: Its whole docstring.
  parameters: The JSON Schema of a run's `args`.
Inferlets:
  inferlets: The tenant's uploads, then the library.
Source:
  files: Each file's text by its path.
  bundle: Whether it came with a `[tool.tartlet]` table's data files and packages. Those are not among the `files`.

Snapshot:
  name: What an inferlet loads it by.
  bytes: The size of its file.
  saved_at: Unix time.
  model: The model that computed it.
  tokens: Its length.
  error: If the file can't be read, why. It then has no `model` or `tokens`.
Snapshots:
  snapshots: The tenant's, by name.
Adapter:
  name: Means its newest version.
  digest: The first 32 hexadecimal digits of the file's SHA-256.
  ref: Means exactly this version.
  bytes: The size of its file.
  models: The served models that it fits.
  uploaded_at: Unix time.
DamagedAdapter:
  name: The name that it was uploaded under.
  error: Why it can't be read.
Adapters:
  adapters: The tenant's uploads.
Weights:
  model: The model that has changed.
  weights_version: 0 is the checkpoint's, and each update adds one.

Health:
  status: "`ok` with 200, and `unavailable` with 503."
Status:
  version: Tartlet's.
  tenant: Whose key this is.
  draining: Whether the daemon is stopping, and takes no more runs.
  models: Each with its `name`, `state`, `kernels`, `restarts`, `weights_version`, KV `pages` and `sequences`.
  workers: The processes that run inferlets, each with its `pid` and its number of `runs`.

CompletionBody: &generating
  model: >-
    A name from `GET /v1/models`, or `default` for the first model. `MODEL+ADAPTER` adds an adapter.
    In a conversation, `TECHNIQUE@MODEL` lets an inferlet answer.
  stream: Answer with server-sent events.
  stream_options: What a stream also gives.
  max_tokens: The most tokens to generate.
  n: How many choices to give for each prompt.
  temperature: 0 picks the likeliest token, and higher values flatten the distribution.
  top_p: Sample among the likeliest tokens that have this much of the probability.
  min_p: Drop the tokens that are less likely than this share of the likeliest.
  seed: Makes sampling repeatable.
  frequency_penalty: Taken from a token's logit for each time that it was generated.
  presence_penalty: Taken from the logit of a token that was generated.
  repetition_penalty: Above 1, tokens that have occurred become less likely.
  logit_bias: What to add to logits, by token id.
  min_tokens: The end token is not sampled before this many.
  stop_token_ids: Tokens that end the answer.
  ignore_eos: Go on past the model's end token.
  response_format: Its `type` is `text`, `json_object` or `json_schema`. A grammar enforces it.
  logprobs: Give each token's log-probability, with this many alternatives.
  echo: Start the text with the prompt. With `logprobs`, this scores it.
ChatBody: &conversing
  <<: *generating
  messages: The conversation. Each message has a `role`, and text as its `content`.
  max_completion_tokens: The same as `max_tokens`, and wins over it.
  logprobs: Give each token's log-probability.
  top_logprobs: How many alternatives to give for each token.
  tools: The functions that the model may call, with the JSON Schemas of their arguments.
  parallel_tool_calls: Whether an answer may have several calls.
  modalities: Only text.
  reasoning_effort: For a template that reads it. `none` turns reasoning off.
  verbosity: For a template that reads it.
  thinking_token_budget: After this many tokens, reasoning is closed and the model answers.
  continue_final_message: Go on with the last message, in place of starting a new one.
  add_generation_prompt: End the prompt with the start of the assistant's turn.
  chat_template_kwargs: Variables for the chat template, such as `enable_thinking`.
StreamOptions:
  include_usage: End with a chunk that has the `usage`.
EmbeddingBody:
  <<: *generating
  encoding_format: Numbers, or little-endian float32 in base64.
TokenizeBody:
  <<: *conversing
  prompt: A text. Give either this or `messages`.
  return_token_strs: Also spell each token.
DetokenizeBody:
  tokens: Token ids.
ResponseBody:
  <<: *conversing
  input: A text, or items, which are messages, `reasoning`, `function_call`, `function_call_output` and `item_reference`.
  instructions: The system message. It is not carried over from a previous response.
  previous_response_id: Go on from this stored response.
  store: Keep the response, so that it can be read and followed.
  metadata: Your own labels, which the response repeats.
  max_output_tokens: The most tokens to generate.
  text: The form of the answer.
  reasoning: How much the model reasons.
  include: "`message.output_text.logprobs` adds log-probabilities."
  background: Only false.
Text:
  <<: *conversing
  format: Its `type` is `text`, `json_object` or `json_schema`. A grammar enforces it.
Reasoning:
  effort: For a template that reads it. `none` turns reasoning off.
  context: Only `auto`.
  mode: Only `standard`.

Model:
  id: What a request gives as `model`.
  object: "`model`"
  created: When the daemon started, in Unix time.
  owned_by: "`tartlet`"
Models: &list
  object: "`list`"
  data: Models, adapters and techniques.
Choices: &answer
  id: The answer's id.
  object: "`chat.completion` or `text_completion`."
  created: Unix time.
  model: As the request named it.
  choices: Each has an `index`, a `message` or a `text`, any `logprobs`, and a `finish_reason`.
  usage: The tokens of the prompt and of the answer, and how many came from the prefix cache.
Embeddings:
  <<: [*list, *answer]
  data: For each input, its `index` and its `embedding`.
  usage: The tokens of the inputs.
ModelResponse:
  <<: *answer
  id: For `previous_response_id`, and the routes under `/v1/responses/{id}`.
  object: "`response`"
  created_at: Unix time.
  status: "`completed`, or `incomplete` if it ran out of tokens."
  output: Items of the types `reasoning`, `message` and `function_call`.
Deleted:
  id: The response's id.
  object: "`response.deleted`"
  deleted: Always true.
Items:
  <<: *list
  data: One page of items.
  has_more: If so, ask again with the last item's id as `after`.
InputTokens: &count
  object: "`response.input_tokens`"
  input_tokens: The length of the prompt, with the chat template.
Tokenized:
  count: The number of tokens.
  max_model_len: The most tokens that a context may have.
  tokens: Their ids.
  token_strs: With `return_token_strs`, their spellings.
Detokenized:
  prompt: The text.
OpenAIRefusal: *refusal
OpenAIFailure:
  message: For people. Its words may change.
  type: The class of error, such as `invalid_request_error`.
  param: The parameter at fault, if it is known.
  code: For programs, such as `model_not_found` or `context_length_exceeded`.

CountBody: &messages
  <<: *conversing
  messages: The conversation. If the last turn is the assistant's, the answer continues it.
  system: The system message, as a text or as blocks.
  stop_sequences: Strings that end the answer.
  tools: The tools that the model may use, each with a `name` and an `input_schema`.
  tool_choice: Whether the model must use a tool.
  thinking: Whether the model reasons first.
  output_config: The effort, and a schema for the answer.
MessageBody: *messages
Turn:
  role: Who speaks.
  content: A text, or blocks of the types `text`, `thinking`, `tool_use` and `tool_result`.
Thinking:
  type: "`enabled` and `adaptive` let a model that can reason do so."
  budget_tokens: After this many tokens, reasoning is closed and the model answers.
  display: "`omitted` leaves the reasoning's text out of the answer."
ToolChoice:
  type: "`any` forces a call, and `tool` a call of `name`."
  name: The tool to call.
  disable_parallel_tool_use: At most one call.
OutputConfig:
  effort: For a template that reads it.
  format: A grammar holds the answer to this.
Format:
  type: Only `json_schema`.
  schema: The JSON Schema of the answer.
Message:
  <<: *answer
  type: "`message`"
  role: "`assistant`"
  content: Blocks of the types `thinking`, `text` and `tool_use`.
  stop_reason: Such as `end_turn`, `max_tokens`, `stop_sequence` or `tool_use`.
  stop_sequence: The one that ended the answer, if any did.
TokenCount: *count
AnthropicRefusal:
  <<: *refusal
  type: "`error`"
AnthropicFailure:
  type: For programs, such as `invalid_request_error` or `not_found_error`.
  message: For people. Its words may change.
