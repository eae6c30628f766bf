"""From prompts, chats, answers, spans and media to the tokens that a model is fed."""
