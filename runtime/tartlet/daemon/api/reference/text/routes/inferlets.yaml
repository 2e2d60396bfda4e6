GET /v1/inferlets:
  summary: List inferlets
  about: Each can be the `inferlet` of `POST /v1/runs`. An upload hides the library's of the same name.
  answers: {200: The inferlets.}
  examples:
    plain:
      summary: One of the library
      answer:
        inferlets:
          - summary: Turn texts into vectors for search, as in SGPT (Muennighoff, 2022).
            description: |-
              Turn texts into vectors for search, as in SGPT (Muennighoff, 2022).

              A vector is the mean of the final hidden states, weighted by position, since a later token has seen
              more of the text. It has length 1, so a dot product is a cosine.
            parameters:
              type: object
              properties:
                prompts:
                  anyOf:
                    - type: array
                      items: {type: string}
                    - {type: 'null'}
                  description: the texts to embed
                  default: null
                tokens:
                  anyOf:
                    - type: array
                      items:
                        type: array
                        items: {type: integer}
                    - {type: 'null'}
                  description: further texts, as lists of token ids
                  default: null
                adapter:
                  anyOf:
                    - {type: string}
                    - {type: 'null'}
                  default: null
              required: []
              additionalProperties: false
            name: embed
            digest: 9c8bd5b1afe1b6061af884c17ea76dec
            ref: embed@9c8bd5b1afe1b6061af884c17ea76dec
            origin: library
  errors: [damaged-uploads]

POST /v1/inferlets:
  summary: Send an inferlet without a name
  about: It is checked as an upload is, but is not listed.
  body: &file Type Python source as `text/plain`, or choose `application/octet-stream` to send a file.
  answers: {200: It loads. Give its `ref` as the `inferlet` of a run.}
  examples:
    plain:
      summary: Python source
      body: |
        """Count the tokens of a text."""

        from tartlet_sdk import Context


        async def main(text: str) -> int:
            return len(Context().append(text))
      answer:
        summary: Count the tokens of a text.
        description: Count the tokens of a text.
        parameters:
          type: object
          properties:
            text: {type: string}
          required: [text]
          additionalProperties: false
        name: inferlet.py
        digest: 3186d964b01d30e7f6295882ef61d3d4
        ref: '@3186d964b01d30e7f6295882ef61d3d4'
        origin: unnamed
  errors: [bad-program, too-large, fails-to-load, stopped]

PUT /v1/inferlets/{name}:
  summary: Upload an inferlet
  about: |
    The daemon loads it once, to check it and to learn the arguments of its `main`. Earlier versions
    stay, as `NAME@DIGEST`. Run the example with *Your upload* of `POST /v1/runs`.
  parameters:
    name: {description: What runs will call it., example: hello}
  body: *file
  answers: {200: It is stored.}
  examples:
    plain:
      summary: Python source
      body: |
        """Greet someone, and save the conversation as a snapshot."""

        from tartlet_sdk import Context


        async def main(name: str) -> str:
            context = Context().user(f"Say hello to {name}.")
            reply = await context.generate(16)
            await context.save("greeting")
            return reply.text
      answer:
        summary: Greet someone, and save the conversation as a snapshot.
        description: Greet someone, and save the conversation as a snapshot.
        parameters:
          type: object
          properties:
            name: {type: string}
          required: [name]
          additionalProperties: false
        name: hello
        digest: ae017b9f9032fc7af3160f835938a8b2
        ref: hello@ae017b9f9032fc7af3160f835938a8b2
        origin: upload
  errors: [bad-program, too-large, no-upload-space, fails-to-load, stopped]

GET /v1/inferlets/{name}:
  summary: Describe an inferlet
  about: "`parameters` says what the `args` of a run may hold."
  parameters:
    name: {description: "A name from `GET /v1/inferlets`, or `NAME@DIGEST`.", example: completion}
  answers: {200: The inferlet.}
  examples:
    plain:
      summary: One of the library
      answer:
        summary: Continue a text.
        description: Continue a text.
        parameters:
          type: object
          properties:
            prompt: {type: string, description: the text to continue}
            max_tokens: {type: integer, description: the most tokens to add, default: 128}
            temperature: {type: number, description: 0 picks the likeliest token, default: 0.0}
            top_p: {type: number, description: sample from this much of the probability, default: 1.0}
            seed:
              anyOf:
                - {type: integer}
                - {type: 'null'}
              description: makes sampling repeatable
              default: null
            stop:
              anyOf:
                - type: array
                  items: {type: string}
                - {type: 'null'}
              description: end before any of these strings
              default: null
            ignore_eos: {type: boolean, description: go on past the model's end token, default: false}
          required: [prompt]
          additionalProperties: false
        name: completion
        digest: 41365dee5d5dfa4e4e159550e983d993
        ref: completion@41365dee5d5dfa4e4e159550e983d993
        origin: library
  errors: [no-inferlet, damaged-uploads]

DELETE /v1/inferlets/{name}:
  summary: Remove an upload
  about: The example needs `PUT /v1/inferlets/hello` first.
  parameters: &upload
    name: {description: "A name from `GET /v1/inferlets`, or `NAME@DIGEST`.", example: hello}
  answers: {204: It is removed.}
  errors: [not-an-upload, no-inferlet, damaged-uploads]

GET /v1/inferlets/{name}/source:
  summary: Read an inferlet's source
  about: The example needs `PUT /v1/inferlets/hello` first. The library's can be read too, such as `chat`.
  parameters: *upload
  answers: {200: The files.}
  examples:
    plain:
      summary: An upload
      answer:
        files:
          hello.py: |
            """Greet someone, and save the conversation as a snapshot."""

            from tartlet_sdk import Context


            async def main(name: str) -> str:
                context = Context().user(f"Say hello to {name}.")
                reply = await context.generate(16)
                await context.save("greeting")
                return reply.text
        bundle: false
  errors: [no-inferlet, damaged-uploads]
