"""Small models, trainer runs on them, and the same training in plain torch."""

import json

import torch
import transformers

from scale_bema.cli.main import main
from scale_bema.data import DataConfig, Order, load_data
from scale_bema.data.embedded import embedded_tokenizer
from tests import oracle
from tests.contract import suite

STEPS, BATCH, LR, DECAY, CLIP = 4, 5, 3e-3, 0.1, 0.5
# Adam turns the rounding noise in a near-zero gradient into a whole step, unless eps outweighs it.
EPS = 1e-4
BEMA = {"update_freq": 2, "lag": 3, "gamma": 1}


def write_model(folder, kind="llama", *, max_shard_size="1GB", **changes):
    tokenizer = embedded_tokenizer()
    options = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **options | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # so that no two norms or biases can stand in for another
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    tokenizer.save_pretrained(folder)
    return folder


def write_data(folder):
    for name, numbers in (("train", range(1, 24)), ("eval", range(30, 37))):
        rows = [
            {"prompt": f"{n} cubed?", "response": f"It is {n**3}{'!' * (n % 7)}"} for n in numbers
        ]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return DataConfig(train=str(folder / "train.jsonl"), eval=str(folder / "eval.jsonl"))


def flags(model, data, output, engine="megatron", **settings):
    settings = {
        "engine": engine,
        "model": model,
        "output_dir": output,
        "data.train": data.train,
        "data.eval": data.eval,
        "steps": STEPS,
        "global_batch_size": BATCH,
        "precision": "fp32",
        "lr": LR,
        "adam_eps": EPS,
        "weight_decay": DECAY,
        "clip_grad": CLIP,
        "snapshot.enabled": "false",
        "bema.tune": "false",  # a fit would magnify the rounding in which layouts differ
        **{f"bema.{name}": value for name, value in BEMA.items()},
        **settings,
    }
    return [f"--{name}={value}" for name, value in settings.items()]


def train(*commands):
    """Run the trainer on this rank, once for each list of flags."""
    from scale_bema.train import config, trainer

    return [trainer.train(config.parse_config(argv)) for argv in commands]


def logged(output, tag):
    rows = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return list({row["step"]: row[tag] for row in rows if tag in row}.values())


def outcome(output):
    """What a finished run left, in the form of `plain_torch`."""
    assert (
        main(["export", str(output), "--weights=standard", f"--output_dir={output}/standard"]) == 0
    )
    return {
        "loss": logged(output, "train/loss"),
        "grad_norm": logged(output, "train/grad_norm"),
        "held_out": [logged(output, f"eval/{kind}/loss")[-1] for kind in ("live", "bema")],
        "live": suite.arrays(suite.exported(output / "model")),
        "bema": suite.arrays(suite.exported(output / "bema")),
        "standard": suite.arrays(suite.exported(output / "standard")),
    }


def plain_torch(folder, data):
    """One process, one example at a time. Only the examples and their order are the product's."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    examples = load_data(data, embedded_tokenizer())
    matrices = [p for p in model.parameters() if p.ndim > 1]
    others = [p for p in model.parameters() if p.ndim == 1]
    groups = [{"params": matrices, "weight_decay": DECAY}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, LR, eps=EPS)
    result = {"loss": [], "grad_norm": []}
    trajectory = [suite.arrays(dict(model.named_parameters()))]
    for step in range(STEPS):
        rows = Order(len(examples.train), 0).take(step * BATCH, BATCH)
        optimizer.zero_grad()
        loss = mean_loss(model, [examples.train[row] for row in rows])
        loss.backward()
        result["loss"].append(loss.item())
        result["grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step()
        trajectory.append(suite.arrays(dict(model.named_parameters())))
    result["live"] = oracle.average(trajectory, "live")
    result["bema"] = oracle.power(trajectory, BEMA["gamma"])
    result["standard"] = oracle.average(trajectory, **BEMA)
    result["held_out"] = []
    for kind in ("live", "bema"):
        for name, parameter in model.named_parameters():
            parameter.data.copy_(torch.from_numpy(result[kind][name]))
        result["held_out"].append(mean_loss(model, examples.eval).item())
    return result


def mean_loss(model, examples):
    losses = []
    for example in examples:
        tokens, start = torch.tensor(list(example.tokens), dtype=torch.int64), example.prompt_len
        logits = model(tokens[None]).logits[0, start - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[start:], reduction="none"))
    return torch.cat(losses).mean()


def differences(actual, expected):
    """The largest absolute difference of each kind."""
    found = {}
    for kind, wanted in expected.items():
        if isinstance(wanted, dict):
            assert actual[kind].keys() == wanted.keys()
            pairs = [(actual[kind][name], values) for name, values in wanted.items()]
            gaps = [abs(ours - theirs).max() for ours, theirs in pairs]
        else:
            gaps = [abs(ours - theirs) for ours, theirs in zip(actual[kind], wanted, strict=True)]
        found[kind] = torch.tensor(gaps).max().item()  # keeps a NaN, which `max` might drop
    return found
