"""One layer for local, bucket and Hub paths.

`files` reads and writes whole files, `listing` expands folders and globs, `folders` reads byte ranges through
tensorstore, `hub` fetches and uploads models, and `datasets` resolves the Hub's datasets by name. All of them report
failures by the rule in `io_errors`.
"""
