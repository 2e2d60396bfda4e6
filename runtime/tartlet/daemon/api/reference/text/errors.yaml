# What operations name under `errors`. The `kind`, `message` and any `parameter` make the example.

no-key:
  status: 401
  when: The daemon has keys, and this one is missing, unknown or revoked.
  kind: denied
  message: this daemon doesn't know that API key, or it has been revoked.
foreign-page:
  status: 403
  when: The daemon has no keys, and the request is from another site's page, or for an unknown host name.
  kind: denied
  message: this daemon has no keys, and answers no other site's page.
too-many-requests:
  status: 429
  when: The tenant has too many requests under way.
  kind: limit-exceeded
  message: this tenant may have 8,192 requests at once (--max-requests).
unavailable:
  status: 503
  when: The data folder can't be used for now, or no replica of a cluster answers.
  kind: internal
  message: no replica answers. See `serve status`.

too-large:
  status: 413
  when: The body is above `--upload-size`.
  kind: limit-exceeded
  message: this request may have 64 MiB (--upload-size).
too-many-runs:
  status: 429
  when: The tenant has too many runs, or a quota is used up for now.
  kind: limit-exceeded
  message: this tenant may have 4,096 runs at once, with detached ones and children (--max-runs).
stopped:
  status: 503
  when: The daemon is stopping, or the backend or the workers are lost.
  kind: busy
  message: the daemon is stopping, and takes no more runs.
bad-query:
  status: 400
  when: A parameter has a bad value.
  kind: invalid-argument
  message: "query.all: Input should be a valid boolean, unable to interpret input."
bad-check:
  status: 400
  when: "`check` is not a boolean."
  kind: invalid-argument
  message: "query.check: Input should be a valid boolean, unable to interpret input."
bad-name:
  status: 400
  when: The name is not allowed.
  kind: invalid-argument
  message: "'a b' can't be a name. Use up to 128 letters, digits, '_', '-' and '.', starting with a letter or digit."
no-served-model:
  status: 404
  when: No such model is served.
  kind: not-found
  message: "no model is served as 'unknown'. Served: HuggingFaceTB/SmolLM2-135M-Instruct."

bad-run:
  status: 400
  when: The body is not JSON, or a field is missing, unknown or out of range.
  kind: invalid-argument
  message: "body.inferlet: Field required."
no-run:
  status: 404
  when: The tenant has no such run, or it ended long ago.
  kind: not-found
  message: there is no run 'unknown'. See `tartlet ps --all`.
bad-cursor:
  status: 400
  when: The cursor is past the last event, or a parameter has a bad value.
  kind: invalid-argument
  message: the cursor is 99, but the run is at 12.
bad-message:
  status: 400
  when: The body is not JSON, or is null.
  kind: invalid-argument
  message: a message can't be null, which tells a guest that input has ended.
input-closed:
  status: 409
  when: The run has ended, or its input is closed.
  kind: closed
  message: run 936c6cfd86c5 takes no more input.

no-inferlet:
  status: 404
  when: There is no such inferlet.
  kind: not-found
  message: there is no inferlet 'unknown'. See `tartlet list`.
bad-program:
  status: 400
  when: The name or the file name is not allowed, or the body is no program.
  kind: invalid-argument
  message: "query.filename: String should have at most 255 characters."
fails-to-load:
  status: 422
  when: The inferlet fails to load, as with a syntax error. The error may have a `traceback`.
  kind: failed
  message: "hello.py, line 1: SyntaxError: invalid syntax"
no-upload-space:
  status: 413
  when: The tenant's uploads would be past their quota.
  kind: limit-exceeded
  message: the uploads would take 1,100,000 bytes with their old versions, and the limit is 1 MiB (--upload-space).
damaged-uploads:
  status: 422
  when: The database of uploads is damaged.
  kind: damaged
  message: "uploads.sqlite is damaged: file is not a database. Restore it, or move it away."
not-an-upload:
  status: 400
  when: The inferlet is the library's.
  kind: invalid-argument
  message: chat is not an upload, and only uploads can be removed.

no-snapshot:
  status: 404
  when: The tenant has no such snapshot.
  kind: not-found
  message: there is no snapshot 'unknown'. See `tartlet snapshots list`.
damaged-snapshot:
  status: 422
  when: The body is no snapshot, or its checksum fails.
  kind: damaged
  message: "snapshot 'greeting' is damaged: its header can't be read. Save it again."
no-snapshot-space:
  status: 413
  when: The tenant's snapshots would be past `--snapshot-space`.
  kind: limit-exceeded
  message: this request may have 16,384 MiB (--snapshot-space).

no-adapter:
  status: 404
  when: The tenant has no such adapter.
  kind: not-found
  message: there is no uploaded adapter 'unknown'. See `tartlet adapters list`.
bad-tensors:
  status: 400
  when: The body is not a whole safetensors file, holds NaN, or doesn't fit the model. Nothing has changed.
  kind: invalid-argument
  message: it is cut short, or is not in safetensors' format.
no-adapter-space:
  status: 413
  when: The tenant's adapters would be past their quota.
  kind: limit-exceeded
  message: this request may have 4,096 MiB (--adapter-space).
damaged-manifest:
  status: 422
  when: What the data folder holds of an earlier upload is damaged.
  kind: damaged
  message: adapters/default/tuned.json is damaged. Restore it, or remove it.
not-an-operator:
  status: 403
  when: The key is not an operator's.
  kind: denied
  message: new weights need a key from `tartlet keys create TENANT --operator`.

bad-parameter:
  status: 400
  when: The body is not JSON, or a parameter is missing, bad or not supported.
  kind: invalid-argument
  parameter: unknown
  message: the parameter 'unknown' is not supported.
too-long:
  status: 400
  when: The prompt doesn't fit the model's context.
  kind: context-full
  message: the context would have 9,000 tokens, but HuggingFaceTB/SmolLM2-135M-Instruct takes 8,192.
no-model:
  status: 404
  when: There is no such model, adapter or technique.
  kind: no-model
  message: "no model is served as 'unknown'. Served: HuggingFaceTB/SmolLM2-135M-Instruct."
bad-model:
  status: 400
  when: The technique takes no `messages`, or the adapter fits several models.
  kind: invalid-argument
  parameter: model
  message: "completion can't answer a chat: its main has no argument `messages`."
raised:
  status: 500
  when: The inferlet behind the route raised, or was killed.
  kind: cancelled
  message: the run was killed.
damaged-data:
  status: 500
  when: A database in the data folder is damaged.
  kind: damaged
  message: "responses.sqlite is damaged: file is not a database. Restore it, or move it away."
timed-out:
  status: 504
  when: The run took longer than `--run-timeout`.
  kind: timeout
  message: a run may last 86400 seconds (--run-timeout).
no-response:
  status: 404
  when: The tenant has no such stored response.
  kind: not-found
  message: no response 'unknown' is stored.
no-events:
  status: 400
  when: "`stream` is not false."
  kind: invalid-argument
  parameter: stream
  message: a stored response has no events. Leave out stream.
bad-page:
  status: 400
  when: "`after` names no item, or a parameter has a bad value."
  kind: invalid-argument
  parameter: after
  message: after must be the id of one of these items.
