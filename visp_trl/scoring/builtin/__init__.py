"""The built-in rewards that serve any task. The LLM judge has a package of its own, `llm`."""
