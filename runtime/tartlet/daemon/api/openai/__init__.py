"""The routes that speak OpenAI's API. They translate and format; inferlets do the work."""
