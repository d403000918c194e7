"""A stand-in for the Hub's API for datasets, on loopback."""

import hashlib
import http.server
import json
import re
import urllib.parse

_ROUTE = re.compile(r"(/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)(?:/([^/]+)/?(.*))?)?")


class Hub(http.server.ThreadingHTTPServer):
    """`commits` has each repository's files at each of its commits, and `downloads` every file that was read."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.cards, self.gated, self.downloads, self.is_down = {}, {}, set(), [], False

    def commit(self, repository, files, **card):
        sha = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits.setdefault(repository, {})[sha], self.cards[repository] = files, card
        return sha


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, content=b"{}", **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self):
        url, hub = urllib.parse.urlsplit(self.path), self.server
        found = _ROUTE.fullmatch(url.path)
        if hub.is_down:
            return self.reply(503)
        if found is None or found[2] not in hub.commits:
            return self.reply(404, X_Error_Code="RepoNotFound")
        _, repository, action, revision, path = (urllib.parse.unquote(part or "") for part in found.groups())
        if action in ("auth-check", "resolve") and repository in hub.gated:
            return self.reply(403, X_Error_Code="GatedRepo")
        sha = list(hub.commits[repository])[-1] if revision in ("", "main") else revision
        if (files := hub.commits[repository].get(sha)) is None:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if action == "resolve":
            hub.downloads.append(path)
            start, stop = re.findall(r"\d*", self.headers.get("Range", "bytes=0-").removeprefix("bytes="))[:3:2]
            return self.reply(206, files[path][int(start) : int(stop or 10**12) + 1])
        if action == "tree":
            entries = self.tree(files, path, is_recursive="recursive=true" in url.query.lower())
            return self.reply(200, entries) if entries else self.reply(404, X_Error_Code="EntryNotFound")
        gated = repository in hub.gated and "manual"
        return self.reply(200, {"id": repository, "sha": sha, "gated": gated, "cardData": hub.cards[repository]})

    def tree(self, files, folder, *, is_recursive):
        entries = {}
        for path, content in files.items():
            parts, depth = path.split("/"), len(folder.split("/")) if folder else 0
            if "/".join(parts[:depth]) == folder:
                for end in range(depth + 1, len(parts) + 1)[: None if is_recursive else 1]:
                    kind, name = "file" if end == len(parts) else "directory", "/".join(parts[:end])
                    entries[name] = {
                        "type": kind,
                        "path": name,
                        "size": len(content),
                        "oid": hashlib.sha1(content).hexdigest(),
                    }
        return list(entries.values())
