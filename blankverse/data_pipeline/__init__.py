"""The path from text files to a batch.

1. `discovery` finds the files, and `readers/` turns them into documents.
2. `tokenizers/` encodes the documents, `sentences` marks their sentences, and `fim` can rearrange them.
3. `preparation` writes the tokens once to a token store (`stores/`), which `cache` finds again for later runs.
4. `sampling/` computes which window of which store each row of a step is, and reads it as `rows.RawRows`.
5. `loader` has the objective turn those rows into a `batches.HostBatch`, and prefetches the next batches.

Fine-tuning and scoring use whole examples instead of windows. `example_packing` packs those into rows.
"""
