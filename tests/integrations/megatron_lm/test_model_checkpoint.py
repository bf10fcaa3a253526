"""The average as a Megatron checkpoint, written and loaded by the real `pretrain`."""

import json
import sys
from importlib.metadata import version

import pytest
import torch
from safetensors.torch import load_file

from scale_bema import BEMAConfig, attach
from scale_bema.averaging.average_set import Choice
from scale_bema.errors import InputError
from tests.engines.megatron.launch import launch

RELEASE = tuple(map(int, version("megatron-core").split(".")[:2]))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(RELEASE < (0, 21), reason="needs megatron-core 0.21"),
]

SEQ_LEN, VOCAB = 8, 30
FLAGS = f"""
    --num-layers 2 --hidden-size 16 --ffn-hidden-size 24 --num-attention-heads 4 --swiglu
    --group-query-attention --num-query-groups 2 --normalization RMSNorm --disable-bias-linear
    --position-embedding-type rope --seq-length {SEQ_LEN} --max-position-embeddings {SEQ_LEN}
    --tokenizer-type NullTokenizer --vocab-size {VOCAB} --make-vocab-size-divisible-by 16
    --micro-batch-size 2 --global-batch-size 4 --train-iters 6 --lr 0.02 --lr-decay-style constant
    --eval-iters 0 --eval-interval 100 --num-workers 0 --log-interval 100
    --distributed-backend gloo --transformer-impl local --no-persist-layer-norm --no-rope-fusion
    --no-masked-softmax-fusion --no-gradient-accumulation-fusion --no-bias-swiglu-fusion
    --no-bias-dropout-fusion --no-one-logger
"""
OVERLAP = "--bf16 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
EXPERTS = "--num-experts 4 --qk-layernorm --untie-embeddings-and-output-weights"
CHOICES = {"bema": "bema", "live": "live", "standard": Choice("standard", alpha=0.25)}


class Counting(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return (index + torch.arange(SEQ_LEN + 1)) % VOCAB


def _datasets(sizes, **unused):
    return Counting(), None, None


_datasets.is_distributed = True


def _forward(batches, model):
    tokens = next(batches)
    losses = model(tokens[:, :-1], None, None, labels=tokens[:, 1:])
    return losses, lambda losses: (losses.mean(), {"lm loss": losses.mean().detach().view(1)})


def _pretrain(flags, **events):
    """Each of `events` is called with the hook and Megatron's context."""
    from megatron.core.enums import ModelType
    from megatron.training import argument_utils, arguments, callbacks, global_vars, training

    from scale_bema.integrations.megatron_lm import results
    from tests.integrations.megatron_lm.pretrain_on_cpu import prepare

    hooks = []

    def start(context):
        options = {"optimizer": context.optimizer, **results.attach_options()}
        hooks.append(attach(context.model, BEMAConfig(update_freq=1, lag=3), **options))

    manager = callbacks.CallbackManager()
    manager.register("on_data_init_start", start)
    for name, call in events.items():
        manager.register(name, lambda context, call=call: call(hooks[0], context))
    sys.argv = ["pretrain", *FLAGS.split(), *flags.split()]
    prepare()
    args = arguments.parse_and_validate_args()
    model = argument_utils.gpt_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model)
    global_vars.set_run_config(config)
    training.pretrain(config, _datasets, ModelType.encoder_or_decoder, _forward, callbacks=manager)


def _train(folder, flags, save_at):
    """Exports each choice at the steps `save_at`, in both formats, and the last live weights."""
    from scale_bema.integrations.megatron_lm import results

    def write(bema, context):
        for name, choice in CHOICES.items() if bema.step in save_at else ():
            results.save_model_checkpoint(bema, context, folder / "megatron" / name, choice)
            bema.export(folder / name, choice)

    _pretrain(
        f"{flags} --save {folder} --save-interval 2 --save-retain-interval 4",
        on_train_step_start=write,
        on_train_end=lambda bema, context: bema.export(folder / "last", "live"),
    )


def _finetune(checkpoint, flags, export_to):
    def export(bema, context):
        assert context.train_state.iteration == 0
        bema.export(export_to, "live")  # which reads the masters

    flags += f" --pretrained-checkpoint {checkpoint} --train-iters 1"
    _pretrain(flags, on_train_start=export)


def assert_same_export(folder, other):
    weights = (load_file(each / "model.safetensors") for each in (folder, other))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


def test_it_loads_at_other_layouts_and_leaves_the_run_as_it_was(tmp_path):
    run, plain = tmp_path / "run", tmp_path / "plain"
    launch(2, _train, run, OVERLAP, (2, 3))
    launch(2, _train, plain, OVERLAP, ())
    assert_same_export(run / "last", plain / "last")
    extra = {path.parts[0] for path in files_in(run) ^ files_in(plain)}
    assert extra == {"megatron", *CHOICES}
    assert (run / "latest_checkpointed_iteration.txt").read_text() == "6"
    assert [path.name for path in (run / "megatron/bema").glob("iter_*")] == ["iter_0000003"]
    assert size_of(run / "megatron/bema/iter_0000003") < size_of(run / "iter_0000004") / 2

    layouts = ["--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2", OVERLAP]
    for name, layout in zip(CHOICES, layouts, strict=True):
        launch(2, _finetune, run / "megatron" / name, f"--bf16 {layout}", tmp_path / name)
        assert_same_export(tmp_path / name, run / name)
    with pytest.raises(AssertionError):
        assert_same_export(run / "bema", run / "standard")
    config = json.loads((run / "bema/config.json").read_text())
    assert config["architectures"] == ["LlamaForCausalLM"]
    assert (config["vocab_size"], config["eos_token_id"]) == (VOCAB, VOCAB - 1)


def size_of(checkpoint):
    """The bytes of tensor data."""
    from torch.distributed.checkpoint import FileSystemReader

    entries = FileSystemReader(checkpoint).read_metadata().state_dict_metadata.values()
    return sum(e.size.numel() * e.properties.dtype.itemsize for e in entries if hasattr(e, "size"))


@pytest.mark.parametrize(
    ("model", "saved", "ranks"),
    [
        pytest.param(EXPERTS, "--expert-model-parallel-size 2", 1, id="experts"),
        pytest.param("", "--pipeline-model-parallel-size 2", 1, id="pipeline"),
        pytest.param("--ckpt-format torch --tensor-model-parallel-size 2", "", 2, id="legacy"),
    ],
)
def test_other_models_and_formats(model, saved, ranks, tmp_path):
    launch(2, _train, tmp_path, f"{model} {saved}", (5,))
    launch(ranks, _finetune, tmp_path / "megatron/bema", model, tmp_path / "loaded")
    assert_same_export(tmp_path / "loaded", tmp_path / "bema")
    assert (tmp_path / "bema/config.json").is_file()


def _save_over_a_later_run(folder):
    from scale_bema.integrations.megatron_lm import results

    def write(bema, context):
        results.save_model_checkpoint(bema, context, folder)
        (folder / "iter_0000100").mkdir()
        before = files_in(folder)
        with pytest.raises(InputError, match="holds iter_0000100"):
            results.save_model_checkpoint(bema, context, folder)
        assert files_in(folder) == before

    _pretrain("", on_train_end=write)


def test_checkpoints_of_a_later_run_are_not_replaced(tmp_path):
    launch(1, _save_over_a_later_run, tmp_path / "bema")
    assert (tmp_path / "bema/iter_0000006").is_dir()


def _export_with_a_tokenizer(source, folder):
    from scale_bema.integrations.megatron_lm import results

    _pretrain(
        f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {source}",
        on_train_end=lambda bema, _: bema.export(folder, tokenizer=results.tokenizer()),
    )


def test_an_export_has_the_runs_tokenizer_and_its_vocabulary(tmp_path):
    from tokenizers import Tokenizer, models
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCAB + 5)}, "w0"))
    own = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="w3", eos_token="w4")
    own.save_pretrained(tmp_path / "source")
    launch(1, _export_with_a_tokenizer, tmp_path / "source", tmp_path / "bema")
    assert AutoTokenizer.from_pretrained(tmp_path / "bema").get_vocab() == own.get_vocab()
    config = json.loads((tmp_path / "bema/config.json").read_text())
    assert [config[key] for key in ("vocab_size", "bos_token_id", "eos_token_id")] == [35, 3, 4]
