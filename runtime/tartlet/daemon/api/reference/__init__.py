"""The API reference: the OpenAPI document, and the page that draws it."""
