"""Score sentence detection against a file with one sentence per line and a blank line between documents.

python benchmarks/sentence_finder.py FILE TOKENIZER...
"""

import sys
from pathlib import Path

from blankverse.data_pipeline.sentences import DocumentEncoder, SentenceFinder
from blankverse.data_pipeline.tokenizers.loader import read_tokenizer


def main(file: str, *names: str) -> None:
    print("| Tokenizer | Precision | Recall |\n|---|---|---|")
    for name in names:
        tokenizer = read_tokenizer(name)
        # The lines are joined with spaces, so the finder cannot see the line breaks.
        documents, true = DocumentEncoder(tokenizer, "lines")(Path(file).read_text("utf-8").split("\n\n"))
        found = SentenceFinder(tokenizer).starts(documents)
        right = (found & true).sum()
        print(f"| `{name}` | {right / found.sum():.1%} | {right / true.sum():.1%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
