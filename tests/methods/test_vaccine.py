import pytest
import torch
from transformers import TrainerCallback

from hfplugins import RandomVaccineCallback, VaccineCallback
from hfplugins.errors import UsageError

from .. import tiny
from ..training import logged, sft_trainer, trained, trainer


class Shifts(TrainerCallback):
    """Records what is added to the attention outputs of a Llama: for each micro-batch, (sites, rows, tokens, width)."""

    def __init__(self, model):
        self.by_batch, self._last = [], {}
        for index, layer in enumerate(model.model.layers):
            layer.self_attn.register_forward_hook(self._compare(index))
            layer.self_attn.o_proj.register_forward_hook(lambda _, inputs, output: setattr(self, "_clean", output))

    def _compare(self, index):
        return lambda _, inputs, output: self._last.update({index: (output[0] - self._clean).detach()})

    def on_step_end(self, *args, **kwargs):
        self.by_batch.append(torch.stack(list(self._last.values())))


def shifts(folder, plugin, **arguments):
    model = tiny.model()
    recorder = Shifts(model)
    trainer(folder, plugin, recorder, model=model, **arguments).train()
    return [shift.cpu() for shift in recorder.by_batch]


def test_batch_scope_has_one_norm_over_sites_rows_and_tokens(tmp_path):
    assert [float(shift.norm()) for shift in shifts(tmp_path, VaccineCallback(0.7))] == pytest.approx([0.7] * 4, 1e-4)


def test_example_scope_has_one_norm_per_row(tmp_path):
    for shift in shifts(tmp_path, VaccineCallback(0.7, scope="example")):
        assert shift.square().sum((0, 2, 3)).sqrt().tolist() == pytest.approx([0.7, 0.7], 1e-4)


def test_example_scope_does_not_depend_on_batching_and_batch_scope_does(tmp_path):
    def difference(scope):
        runs = [
            sft_trainer(tmp_path, VaccineCallback(0.5, scope=scope), max_steps=2, **batching)
            for batching in (
                {"per_device_train_batch_size": 4},
                {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
                {"per_device_train_batch_size": 4, "padding_free": True, "max_length": None},
            )
        ]
        padded, alone, flattened = map(trained, runs)
        return max((padded - alone).abs().max(), (padded - flattened).abs().max())

    assert difference("example") < 1e-6
    assert difference("batch") > 1e-4


def test_every_skips_the_steps_between(tmp_path):
    perturbed = [bool(shift.any()) for shift in shifts(tmp_path, VaccineCallback(every=3), max_steps=5)]
    assert perturbed == [True, False, False, True, False]


def test_the_clean_loss_is_the_stock_trainers_and_the_perturbed_loss_is_higher(tmp_path):
    settings = {"max_steps": 1, "gradient_accumulation_steps": 3}
    stock = trainer(tmp_path, model=tiny.model(dropout=0.2), **settings)
    stock.train()
    vaccinated = trainer(tmp_path, VaccineCallback(0.05), model=tiny.model(dropout=0.2), **settings)
    vaccinated.train()
    [clean], [loss], [norm] = (
        logged(vaccinated, key) for key in ("vaccine/clean_loss", "loss", "vaccine/gradient_norm")
    )
    assert [clean] == pytest.approx(logged(stock, "loss"))
    assert logged(vaccinated, "vaccine/perturbed_loss") == pytest.approx([loss])
    assert loss - clean == pytest.approx(0.05 * norm, rel=0.1)  # to first order, the loss rises by rho * ‖g‖


@pytest.mark.parametrize("plugin", [VaccineCallback(), RandomVaccineCallback(1.0)])
def test_evaluation_is_not_perturbed(tmp_path, plugin):
    built = trainer(tmp_path, plugin, max_steps=2)
    built.eval_dataset, built.args.eval_strategy, built.args.eval_steps = tiny.token_rows(4), "steps", 2
    built.train()
    assert logged(built, "eval_loss") == [built.evaluate()["eval_loss"]]


@pytest.mark.parametrize("plugin", [VaccineCallback, RandomVaccineCallback])
def test_a_site_that_never_runs_is_refused(tmp_path, plugin):
    with pytest.raises(UsageError, match="None of the hooked modules"):
        trainer(tmp_path, plugin(1.0, target_modules=["layers"])).train()


def test_random_noise_has_the_given_variance_and_is_fresh_each_time(tmp_path):
    rows = [row for row in tiny.token_rows(200) if len(row["input_ids"]) == 12]
    noise = torch.stack(shifts(tmp_path, RandomVaccineCallback(0.25), rows=rows))  # steps, sites, ...
    assert noise.var().item() == pytest.approx(0.25, rel=0.1)
    assert noise.mean().abs() < 0.03
    correlations = torch.corrcoef(noise.flatten(0, 1).flatten(1)) - torch.eye(8)
    assert correlations.abs().max() < 0.25


def test_the_sites_and_an_every_that_leaves_one_step_are_announced(tmp_path, caplog):
    trainer(tmp_path, VaccineCallback(every=4), max_steps=4).train()
    assert "2 modules, such as model.layers.0.self_attn.o_proj" in caplog.text
    assert "only step 0 is perturbed" in caplog.text


def test_activation_offloading_is_refused_before_the_first_update(tmp_path):
    built = sft_trainer(tmp_path, VaccineCallback())
    built.args.activation_offloading = True  # afterwards, since TRL cannot set it up without an accelerator
    with pytest.raises(UsageError, match="`activation_offloading`"):
        built.train()
    assert built.state.global_step == 0
