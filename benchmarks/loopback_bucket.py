"""A read-only loopback S3 service that counts requests and serves synthetic stores of any size."""

import contextlib
import dataclasses
import os
import re
import threading
from collections.abc import Iterator, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from unittest import mock

import numpy as np

from blankverse.data_pipeline.stores.manifest import Manifest, PartWriter, StoreContents, part_name
from blankverse.data_pipeline.stores.store import TokenStore
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.storage.folders import MEMORY, Folder

_SENTENCE_TOKENS = 25


class Bucket(ThreadingHTTPServer):
    """An S3 server that serves a store's first part for every part, so that a huge store takes no space."""

    request_queue_size = 256

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files: dict[str, bytes] = {}
        self.answered: list[int] = []
        """The size of each response, in bytes."""

    def put_store(
        self, name: str, tokenizer: Tokenizer, lengths: Sequence[int], parts: int, vocab_size: int | None = None
    ) -> TokenStore:
        """Add a store whose parts have random documents of `lengths`. `vocab_size` determines the ids' dtype."""
        rng, folder, vocab_size = np.random.default_rng(0), Folder(MEMORY), vocab_size or len(tokenizer)
        ids, starts = rng.choice(tokenizer.ordinary_ids, sum(lengths)), np.cumsum(lengths) - lengths
        sentence_starts = rng.random(len(ids)) < 1 / _SENTENCE_TOKENS
        sentence_starts[starts] = True
        part = PartWriter(vocab_size)
        part.add(np.split(ids, starts[1:]), sentence_starts)
        receipt, one = part.write(folder, 0, 0, is_last=True), part.contents
        whole = StoreContents(
            parts * one.documents, parts * one.tokens, digest=one.digest, sentences=parts * one.sentences
        )
        manifest = Manifest(folder, "inputs", vocab_size, whole)
        with mock.patch.object(Manifest, "_open_and_check"):  # The other parts exist only when they are served.
            manifest.write([dataclasses.replace(receipt, index=index) for index in range(parts)], tokenizer)
        self.files |= {f"/bucket/{name}/{file}": folder.read(file) or b"" for file in folder.names()}
        return dataclasses.replace(manifest, folder=Folder(f"s3://bucket/{name}")).open()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Bucket

    def do_GET(self) -> None:
        file = self.server.files.get(re.sub(r"token_parts/0+-\d+", part_name(0, 0), self.path))
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        content = memoryview(file or b"")[slice(int(asked[1]), int(asked[2]) + 1) if asked else slice(None)]
        self.server.answered.append(len(content))
        self.send_response(404 if file is None else 206 if asked else 200)
        self.send_header("ETag", '"0"')
        self.send_header("Content-Length", str(len(content)))
        if file and asked:
            self.send_header("Content-Range", f"bytes {asked[1]}-{asked[2]}/{len(file)}")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: Any) -> None:
        pass


@contextlib.contextmanager
def serving() -> Iterator[Bucket]:
    """Route every `s3://` URL to a new bucket, with dummy credentials."""
    with Bucket() as bucket:
        settings = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{bucket.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        threading.Thread(target=bucket.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with mock.patch.dict(os.environ, settings, clear=True):
                yield bucket
        finally:
            bucket.shutdown()
