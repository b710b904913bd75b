"""Shows a report as terminal text, Markdown, an HTML page or a Chrome trace.

content/ turns a report into a list of blocks, such as sentences and tables (blocks.py). terminal.py,
markdown.py and html/ each draw that list. trace.py reads the report directly.
"""
