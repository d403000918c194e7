"""Train a transformers model for a few steps, and print each step's duration as JSON.

It uses its fastest settings (SDPA where the model has it, fused AdamW, ModernBERT's head on masked positions alone) and
its easiest input: pregenerated random ids, with no padding and no document mask.
"""

import json
import sys
import time

import torch
import transformers


def make_batch(job: dict, vocab_size: int) -> dict[str, torch.Tensor]:
    def ids(length: int) -> torch.Tensor:
        return torch.randint(vocab_size, (job["rows"], length))

    inputs = ids(job["length"])
    if job["task"] == "seq2seq-lm":
        return {"input_ids": inputs, "labels": ids(job["targets"])}
    scored = torch.rand(inputs.shape).argsort() < job["targets"]
    return {"input_ids": inputs, "labels": inputs.where(scored, -100)}


def main() -> None:
    job = json.loads(sys.argv[1])
    on_gpu = job.get("on_gpu", False)
    device = torch.device("cuda" if on_gpu else "cpu")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**job["config"], use_cache=False, sparse_prediction=True)
    with device:
        model = getattr(transformers, job["auto_class"]).from_config(config).train()
        batches = [make_batch(job, config.vocab_size) for _ in range(job["steps"])]
    forward = torch.compile(model) if job.get("compile") else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    seconds = []
    for batch in batches:
        start = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            loss = forward(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"seconds": seconds, "parameters": model.num_parameters()}))


if __name__ == "__main__":
    main()
