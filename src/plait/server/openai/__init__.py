"""OpenAI's protocol: models, completions, chat completions, responses and embeddings."""
