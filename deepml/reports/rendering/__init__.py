"""Reports and tables as text, Markdown, LaTeX, HTML or CSV. Users' names stay text in each."""
