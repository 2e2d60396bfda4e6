"""The inner request that OpenAI's and Anthropic's routes translate to, and how it is answered."""
