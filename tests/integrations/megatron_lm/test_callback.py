"""The callback inside Megatron-LM's real `pretrain`, with its real checkpoints."""

import json
import shutil
import sys
from importlib.metadata import version

import pytest
import torch

from scale_bema import BEMAConfig
from scale_bema.errors import InputError, UnsupportedError
from tests import SAMPLES, oracle
from tests.contract.suite import arrays, assert_close, assert_same, exported
from tests.engines.megatron.launch import launch

pytestmark = pytest.mark.slow

RELEASE = tuple(map(int, version("megatron-core").split(".")[:2]))
HAS_CALLBACKS = RELEASE >= (0, 20)
needs_callbacks = pytest.mark.skipif(not HAS_CALLBACKS, reason="needs megatron-core 0.20")

SETTINGS = {"update_freq": 2, "lag": 3}
SEQ_LEN, VOCAB, FINAL_NORM = 8, 32, "decoder.final_layernorm.weight"
FLAGS = f"""
    --num-layers 2 --hidden-size 16 --num-attention-heads 4 --tensor-model-parallel-size 2
    --seq-length {SEQ_LEN} --max-position-embeddings {SEQ_LEN} --micro-batch-size 2
    --tokenizer-type NullTokenizer --vocab-size {VOCAB} --make-vocab-size-divisible-by 2
    --train-iters 6 --lr 0.02 --lr-decay-style constant --eval-interval 2 --eval-iters 1
    --hidden-dropout 0 --attention-dropout 0 --num-workers 0 --log-interval 1
    --distributed-backend gloo --transformer-impl local --no-persist-layer-norm --no-rope-fusion
    --no-masked-softmax-fusion --no-gradient-accumulation-fusion --no-bias-gelu-fusion
    --no-bias-dropout-fusion --no-one-logger --save-interval 3 --rerun-mode disabled
"""


class Counting(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return (index + torch.arange(SEQ_LEN + 1)) % VOCAB


def _datasets(sizes, **unused):
    return Counting(), Counting(), None


_datasets.is_distributed = True


def _forward(batches, model):
    tokens = next(batches)
    positions = torch.arange(SEQ_LEN).expand(len(tokens), -1)
    losses = model(tokens[:, :-1], positions, None, labels=tokens[:, 1:])
    return losses, lambda losses: (losses.mean(), {"lm loss": losses.mean().detach().view(1)})


def _pretrain(folder, *extra, with_bema=True, evaluate="bema", method="bema", **options):
    """Returns the final norm's weight at the start, after each step, and during evaluations."""
    from megatron.core.enums import ModelType
    from megatron.core.utils import unwrap_model
    from megatron.training import argument_utils, arguments, callbacks, global_vars, training

    from scale_bema.integrations.megatron_lm import MegatronBEMACallback
    from tests.integrations.megatron_lm.pretrain_on_cpu import prepare

    trajectory, evaluated = [], []

    def note(into):
        def read(context):
            weight = unwrap_model(context.model)[0].get_parameter(FINAL_NORM)
            into.append(arrays({FINAL_NORM: weight}))

        return read

    manager = callbacks.CallbackManager()
    if with_bema:
        settings = BEMAConfig(**SETTINGS, method=method)
        manager.add(MegatronBEMACallback(settings, evaluate=evaluate, tune=False))
    manager.register("on_train_start", note(trajectory))
    manager.register("on_train_step_end", note(trajectory))
    manager.register("on_eval_step_end", note(evaluated))

    sys.argv = ["pretrain", *FLAGS.split(), f"--save={folder}", f"--load={folder}", *extra]
    prepare()
    args = arguments.parse_and_validate_args()
    model = argument_utils.gpt_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model)
    global_vars.set_run_config(config)
    if RELEASE == (0, 20):
        global_vars.initialize_runtime_services(args, training=True)
        argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    try:
        training.pretrain(
            config, _datasets, ModelType.encoder_or_decoder, _forward, callbacks=manager, **options
        )
    except SystemExit as stop:
        assert not stop.code
    return trajectory, evaluated


@needs_callbacks
def test_evaluates_exports_and_resumes(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    trajectory, evaluated = launch(2, _pretrain, whole)[0]
    assert len(trajectory) == 7
    for step, seen in zip((2, 4, 6, 6), evaluated, strict=True):
        assert_close(seen, oracle.average(trajectory[: step + 1], **SETTINGS))
    assert_close(arrays(exported(whole / "bema")), oracle.average(trajectory, **SETTINGS))

    launch(2, _pretrain, broken, "--exit-interval=3")
    assert (broken / "iter_0000003/bema_state/manifest.json").is_file()
    assert len(launch(2, _pretrain, broken)[0][0]) == 4
    assert_same(arrays(exported(broken / "bema")), arrays(exported(whole / "bema")))


@needs_callbacks
def test_evaluations_leave_no_trace_under_an_overlapped_gather(tmp_path):
    flags = "--tensor-model-parallel-size=1", "--bf16", "--use-distributed-optimizer"
    flags += "--overlap-grad-reduce", "--overlap-param-gather"
    _, evaluated = launch(2, _pretrain, tmp_path / "swapped", *flags)[0]
    launch(2, _pretrain, tmp_path / "plain", *flags, evaluate="live")
    weights = arrays(exported(tmp_path / "swapped/bema"))
    assert_same(weights, arrays(exported(tmp_path / "plain/bema")))
    assert_same(evaluated[-1], {FINAL_NORM: weights[FINAL_NORM]})


def _pretrain_and_warn(folder):
    with pytest.warns(UserWarning, match="iteration 3 has no BEMA state"):
        return _pretrain(folder)


@needs_callbacks
def test_starts_from_a_checkpoint_without_an_average(tmp_path):
    launch(2, _pretrain, tmp_path, "--exit-interval=3", with_bema=False)
    trajectory, _ = launch(2, _pretrain_and_warn, tmp_path)[0]
    expected = oracle.average(trajectory[:1] * 3 + trajectory, update_after=3, **SETTINGS)
    assert_close(arrays(exported(tmp_path / "bema")), expected)


@needs_callbacks
@pytest.mark.parametrize("method", ["bema", "auto"])
def test_goes_on_from_the_state_that_the_first_release_stored(method, tmp_path):
    """The sample is that release's, from these flags. Megatron's own part is made anew."""
    before, _ = launch(2, _pretrain, tmp_path, "--exit-interval=3", with_bema=False)[0]
    shutil.copytree(SAMPLES / "megatron-callback-v1", tmp_path / "iter_0000003/bema_state")
    after, _ = launch(2, _pretrain, tmp_path, method=method)[0]
    expected = {
        "bema": oracle.average(before + after[1:], **SETTINGS),
        "auto": oracle.power(after, gamma=17),  # which that release did not keep
    }
    assert_close(arrays(exported(tmp_path / "bema")), expected[method])


def _own_evaluation(**unused):
    pass


@pytest.mark.skipif(RELEASE < (0, 21), reason="needs megatron-core 0.21")
def test_a_script_that_evaluates_by_itself_still_gets_its_weights(tmp_path, capsys):
    trajectory, _ = launch(2, _pretrain, tmp_path, method="auto", run_eval=_own_evaluation)[0]
    assert_close(arrays(exported(tmp_path / "bema")), oracle.power(trajectory, gamma=17))
    assert "verdict" in json.loads((tmp_path / "bema/scale_bema.json").read_text())
    assert f"Ship {tmp_path / 'bema'}\n" in capsys.readouterr().out


def _refuse_bad_arguments():
    from scale_bema.integrations.megatron_lm import MegatronBEMACallback

    for bad, message in [
        ({"evaluate": "best"}, "evaluate is one of"),
        ({"evaluate": "power", "config": BEMAConfig(method="bema")}, "not 'power'"),
        ({"tune": "no"}, "True or False"),
        ({"tune_examples": 0}, "tune_examples"),
        ({"update_freq": "often"}, "update_freq"),
        ({"offload": "disk"}, "offload"),
        ({"extra": {"slow": {"lag": -1}}}, "In the average slow"),
    ]:
        with pytest.raises(InputError, match=message):
            MegatronBEMACallback(**bad)


@needs_callbacks
def test_bad_arguments_are_refused_before_megatron_starts():
    launch(1, _refuse_bad_arguments)


def _import_callback():
    with pytest.raises(UnsupportedError, match=r"from megatron-core 0\.20 on"):
        import scale_bema.integrations.megatron_lm  # noqa: F401


@pytest.mark.skipif(HAS_CALLBACKS, reason="needs megatron-core before 0.20")
def test_an_older_release_is_told_what_to_do():
    launch(1, _import_callback)
