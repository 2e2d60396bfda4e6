GET /v1/adapters:
  summary: List adapters
  about: The list is empty until `PUT /v1/adapters/{name}`. The operator's are in `GET /v1/models`.
  answers: {200: The adapters.}
  examples:
    plain:
      summary: After one upload
      answer:
        adapters:
          - name: tuned
            ref: tuned@3f66e2486e93131ec41f9082211e5afc
            digest: 3f66e2486e93131ec41f9082211e5afc
            bytes: 562168
            models: [HuggingFaceTB/SmolLM2-135M-Instruct]
            uploaded_at: 1798802325.0487

PUT /v1/adapters/{name}:
  summary: Upload a LoRA adapter
  about: |
    An inferlet then uses it with `Context(adapter=NAME)`, and OpenAI's and Anthropic's clients as the
    model `MODEL+NAME`. To make the file from a folder that PEFT has saved:

    ```python
    from pathlib import Path
    from safetensors.torch import load_file, save_file

    metadata = {"adapter_config": Path("adapter_config.json").read_text()}
    save_file(load_file("adapter_model.safetensors"), "upload.safetensors", metadata)
    ```
  parameters:
    name: {description: What requests will call it., example: tuned}
    model: {description: The served model that it must fit.}
  body: That `upload.safetensors`. With curl, `--data-binary @upload.safetensors`.
  answers: {200: "It is stored, and new contexts get this version."}
  examples:
    plain:
      summary: An adapter of rank 4
      answer:
        name: tuned
        ref: tuned@3f66e2486e93131ec41f9082211e5afc
        digest: 3f66e2486e93131ec41f9082211e5afc
        bytes: 562168
        models: [HuggingFaceTB/SmolLM2-135M-Instruct]
        uploaded_at: 1798802325.0604
  errors: [bad-name, bad-tensors, no-served-model, no-adapter-space, damaged-manifest, stopped]

DELETE /v1/adapters/{name}:
  summary: Remove an adapter
  about: The example needs `PUT /v1/adapters/tuned` first.
  parameters:
    name: {description: "A name from `GET /v1/adapters`.", example: tuned}
  answers: {204: It is removed.}
  errors: [bad-name, no-adapter]

PUT /v1/weights:
  summary: Replace a model's weights
  about: |
    **This changes the model for every tenant, and outlives a restart.** It needs a key from
    `tartlet keys create TENANT --operator`. A refused file changes nothing.
  parameters:
    model: {description: The served model. By default the first.}
  body: |
    The `model.safetensors` that transformers' `save_pretrained` writes, in one piece, for a model of
    the served one's shape. With curl, `--upload-file model.safetensors`.
  answers: {200: The new weights are in use.}
  examples:
    plain:
      summary: The first update
      answer: {model: HuggingFaceTB/SmolLM2-135M-Instruct, weights_version: 1}
  errors: [bad-tensors, not-an-operator, no-served-model, damaged-manifest, stopped]
