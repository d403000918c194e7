"""One layer for local, bucket and Hub paths.

`files` reads and writes whole files, `listing` expands folders and globs, `folders` reads byte ranges through
tensorstore, and `hub` fetches and uploads models. All of them report failures by the rule in `io_errors`.
"""
