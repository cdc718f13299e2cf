"""Chats: messages into a model's template, and a reply into reasoning, text and tool calls."""
