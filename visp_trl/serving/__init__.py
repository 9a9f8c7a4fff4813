"""`visp serve`: a model behind OpenAI's chat API, and a web page on which to try it and record preferences."""
