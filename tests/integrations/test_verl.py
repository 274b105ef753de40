"""The installed verl's loader-building and checkpoint code, with and without our module."""

import importlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import seekloader
from seekloader.tools.cli.main import main
from tests.integrations import verl_runs
from tests.integrations.verl_runs import MODULE, VARIABLE, ppo, sft, sft_here
from tests.support.data import flat
from tests.support.ranks import run_apart, run_ranks

# 100 rows at a global batch of 8 make epochs of 12 steps.
VERSIONS = pytest.mark.parametrize("version", ["v1", "v0"])
SHUFFLES = pytest.mark.parametrize("shuffle", [True, False])


@pytest.fixture(scope="module")
def processes():
    with verl_runs.processes() as calls:
        yield calls


@pytest.fixture(scope="module")
def before_verl(processes):
    """Calls a function in a new process that has not imported verl yet."""
    return lambda *args: processes[0](run_apart, *args)


@pytest.fixture(scope="module")
def stock(processes):
    return processes[1]


@pytest.fixture(scope="module")
def ours(processes):
    return processes[2]


def at(folder, step):
    return folder / f"global_step_{step}"


@VERSIONS
@SHUFFLES
def test_ppo_resumes_exactly_on_another_worker_count(ours, tmp_path, version, shuffle):
    whole = ours(ppo, version, tmp_path / "a", until=28, workers=2, shuffle=shuffle)
    assert whole.loader.startswith("seekloader")
    assert whole.validation == [list(range(16))]
    first, second = flat(whole.rows[:12]), flat(whole.rows[12:24])
    assert len(set(first)) == len(set(second)) == 96
    assert (first == second == list(range(96))) is not shuffle
    for step, workers in ((11, 0), (12, 0), (17, 1), (24, 0)):
        resume = at(tmp_path / "a", step)
        rest = ours(
            ppo, version, tmp_path / "b", until=28, resume=resume, workers=workers, shuffle=shuffle
        )
        assert rest.samples == whole.samples[step:]  # with the dataset's noise
        assert "batch" not in rest.warnings


@VERSIONS
def test_ppo_finds_the_latest_checkpoint_and_follows_data_seed(ours, tmp_path, version):
    whole = ours(ppo, version, tmp_path / "a", until=15, seed=3).rows
    assert whole != ours(ppo, version, tmp_path / "b", until=15, seed=4).rows
    legs = [ours(ppo, version, tmp_path, until=n, resume="auto", seed=3) for n in (5, 12, 15)]
    assert flat(leg.rows for leg in legs) == whole


def advised(call, *arguments, **named):
    """The settings that a refused resume names."""
    with pytest.raises(ChildProcessError, match="The global batch has changed") as caught:
        call(*arguments, **named)
    found = re.findall(r"trainer\.(total_\w+)=(\d+)", str(caught.value))
    return {name: int(value) for name, value in found}


@VERSIONS
@pytest.mark.parametrize("batch", [4, 16])
def test_ppo_at_another_batch_size_ends_where_the_data_does(ours, tmp_path, version, batch):
    run = {"until": 99, "rows": 96, "ends": {"total_epochs": 2}}
    whole = flat(ours(ppo, version, tmp_path / "a", **run).rows)
    # At 16, verl takes step 6 for the end of an epoch.
    run |= {"batch": batch, "resume": at(tmp_path / "a", 6)}
    ends = advised(ours, ppo, version, tmp_path / "b", **run)
    assert flat(ours(ppo, version, tmp_path / "b", **run | {"ends": ends}).rows) == whole[48:]
    run["resume"] = at(tmp_path / "b", 13)
    assert advised(ours, ppo, version, tmp_path / "c", **run) == ends
    rest = ours(ppo, version, tmp_path / "c", **run | {"ends": ends})
    assert flat(rest.rows) == whole[48 + 7 * batch :]


@VERSIONS
def test_ppo_resumes_a_subset_that_has_no_seed(ours, tmp_path, version):
    whole = ours(ppo, version, tmp_path / "a", until=7, train_max_samples=40)
    assert len(set(flat(whole.rows))) == 40 < max(flat(whole.rows))
    resume = at(tmp_path / "a", 3)
    rest = ours(ppo, version, tmp_path / "b", until=7, train_max_samples=40, resume=resume)
    assert rest.samples == whole.samples[3:]
    other = ours(ppo, version, tmp_path / "c", until=7, train_max_samples=40, seed=1)
    assert set(flat(other.rows)) != set(flat(whole.rows))


def _sft_subsets(file):
    import pandas as pd
    from omegaconf import OmegaConf
    from verl.trainer.sft_trainer import create_sft_dataset

    rows = [[{"role": "user", "content": str(row)}] for row in range(100)]
    pd.DataFrame({"messages": rows}).to_parquet(file)
    config = OmegaConf.create({"shuffle": True, "custom_cls": {}})
    with mock.patch(
        "verl.utils.dataset.multiturn_sft_dataset.extract_system_prompt_and_generation"
    ) as parts:
        parts.return_value = [], []
        return [create_sft_dataset(str(file), config, mock.Mock(), None, 9).messages for _ in "ab"]


def test_sft_draws_the_same_subset_at_each_start(ours, tmp_path):
    one, other = ours(_sft_subsets, tmp_path / "rows.parquet")
    assert one == other
    assert [int(row[0]["content"]) for row in one] != list(range(9))


def test_noise_follows_data_seed_in_plain_order_too(ours, tmp_path):
    one, same, other = (
        ours(ppo, "v1", tmp_path, until=2, shuffle=False, seed=seed).samples for seed in (1, 1, 2)
    )
    assert one == same != other


def _position_saved_by_another_thread():
    loader = importlib.import_module(MODULE).DataLoader(range(12), batch_size=2, num_workers=1)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(next, batches := iter(loader)).result()
        thread.submit(next, batches).result()
    return loader.state_dict()["position"]


def test_verl_may_save_in_another_thread_than_it_fetches_in(ours):
    assert ours(_position_saved_by_another_thread) == 4


@VERSIONS
@pytest.mark.parametrize(("shuffle", "workers"), [(True, 0), (True, 2), (False, 1)])
def test_ppo_resumes_a_stock_checkpoint(stock, ours, tmp_path, version, shuffle, workers):
    old = stock(ppo, version, tmp_path / "old", until=24, workers=workers, shuffle=shuffle)
    assert old.loader.startswith("torchdata")
    new = ours(ppo, version, tmp_path / "new", until=28, shuffle=shuffle).rows
    for step, end in ((5, 12), (12, 12), (17, 24)):
        resume = at(tmp_path / "old", step)
        rest = ours(ppo, version, tmp_path / "b", until=28, resume=resume, shuffle=shuffle)
        assert rest.rows == old.rows[step:end] + new[end:]
    resume = at(tmp_path / "b", 19)
    assert torch.load(resume / "data.pt")["step"] == 19
    again = ours(ppo, version, tmp_path / "c", until=28, resume=resume, shuffle=shuffle)
    assert again.rows == old.rows[19:] + new[24:]


@VERSIONS
def test_ppo_on_other_data_is_refused_and_the_way_out_works(ours, tmp_path, version):
    ours(ppo, version, tmp_path, until=17)
    with pytest.raises(ChildProcessError, match=r"StateError: Cannot resume from .*data.pt.*100"):
        ours(ppo, version, tmp_path, until=20, rows=97, resume="auto")
    (at(tmp_path, 17) / "data.pt").unlink()
    with pytest.raises(ChildProcessError, match=r"data.pt: It is missing.*restart_epoch"):
        ours(ppo, version, tmp_path, until=20, resume="auto")
    (at(tmp_path, 17) / "restart_epoch").touch()
    rest = ours(ppo, version, tmp_path, until=20, rows=97, resume="auto")
    assert rest.rows == ours(ppo, version, tmp_path / "a", until=15, rows=97).rows[12:]


def test_ppo_fetches_a_step_in_several_batches(stock, ours, tmp_path):
    old = stock(ppo, "v1", tmp_path / "old", until=19, gen_batch_size=1)
    resume = at(tmp_path / "old", 14)
    rest = ours(ppo, "v1", tmp_path / "a", until=19, gen_batch_size=1, resume=resume)
    assert rest.rows == old.rows[14:]


def test_inspect_lists_the_rows_of_a_verl_step(ours, tmp_path, capsys):
    rows = ours(ppo, "v1", tmp_path, until=14).rows
    assert main(["inspect", str(at(tmp_path, 14)), "--step", "12", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["indices"] == rows[12]
    assert "verl's step N is loader step N-1" in found["optimizer_steps"]


def _ppo_in_a_group(folder):
    return run_ranks(2, lambda rank: ppo("v1", folder / str(rank), until=12).rows)


def test_the_ppo_controller_reads_everything_even_in_a_process_group(ours, tmp_path):
    one, other = ours(_ppo_in_a_group, tmp_path)
    assert one == other
    assert len(set(flat(one))) == 96


@pytest.fixture(scope="module")
def sft_runs(stock, ours, tmp_path_factory):
    """An unbroken run of three epochs on two ranks, and its stock and seekloader checkpoints."""
    old, new = tmp_path_factory.mktemp("stock"), tmp_path_factory.mktemp("ours")
    [whole] = stock(sft, 2, old, {"workers": 1})
    assert ours(sft, 2, new, {}) == [whole]
    assert len(whole) == 36
    return whole, old / "0", new / "0"


@pytest.mark.parametrize(("ranks", "model_parallel"), [(1, 1), (2, 1), (4, 1), (4, 2)])
def test_sft_resumes_on_any_data_parallel_size(ours, sft_runs, tmp_path, ranks, model_parallel):
    whole, old, new = sft_runs
    cases = [(folder, step) for folder in (old, new) for step in (24, 29)]
    runs = [{"resume": at(*case), "model_parallel": model_parallel} for case in cases]
    assert ours(sft, ranks, tmp_path, *runs) == [whole[step:] for _, step in cases]


def test_sft_goes_from_stock_to_ray_and_back_to_ranks(ours, sft_runs, tmp_path):
    whole, old, _ = sft_runs
    middle = ours(sft_here, tmp_path / "ray", resume=at(old, 22), total_training_steps=26)
    assert middle == whole[22:26]
    # A wider run had saved this step before.
    shutil.copy(at(old, 3) / "data_1.pt", at(tmp_path / "ray", 26))
    assert ours(sft, 2, tmp_path, {"resume": at(tmp_path / "ray", 26)}) == [whole[26:]]


def test_sft_goes_on_at_another_batch_size(ours, sft_runs, tmp_path):
    whole, _, new = sft_runs
    # verl takes step 18 to be in epoch 0 at a batch of 4, and in epoch 3 at 16. It is in epoch 1.
    runs = [
        {"resume": at(new, 18), "batch": batch, "total_epochs": 9, "total_training_steps": steps}
        for batch, steps in ((4, 18 + 13 + 25), (16, 18 + 3 + 6))
    ]
    small, large = map(flat, ours(sft, 2, tmp_path, *runs))
    assert large == flat(whole[18:])
    assert small[:48] + small[52:-4] == large  # The smaller batch drops no rows of the 100.
    assert len(set(small[52:])) == 100
    run = {"resume": at(new, 18), "batch": 16}
    ends = advised(ours, sft_here, tmp_path / "ray", **run)
    assert flat(ours(sft_here, tmp_path / "ray", **run, **ends)) == large
    assert advised(ours, sft, 2, tmp_path, run) == ends


def test_sft_without_its_data_files_is_refused_and_the_way_out_works(ours, sft_runs, tmp_path):
    whole, _, _ = sft_runs
    (folder := at(tmp_path, 17)).mkdir()
    with pytest.raises(ChildProcessError, match=r"data_0.pt: It is missing.*restart_epoch"):
        ours(sft_here, tmp_path / "rest", resume=folder)
    (folder / "restart_epoch").touch()
    assert ours(sft_here, tmp_path / "rest", resume=folder) == whole[12:31]


def test_what_a_stock_sft_checkpoint_does_not_tell_is_not_guessed(ours, sft_runs, tmp_path):
    _, old, _ = sft_runs
    partial = shutil.copytree(at(old, 17), at(tmp_path, 17))
    (partial / "data_1.pt").unlink()
    with pytest.raises(ChildProcessError, match=r"did not save the world_size.*ranks \[0\]"):
        ours(sft_here, tmp_path, resume=partial)
    with pytest.raises(ChildProcessError, match="did not save the epoch"):
        ours(sft_here, tmp_path, resume=at(old, 17), rows=120)


def _sft_on_unequal_data(folder):
    def on_rank(rank):
        with pytest.raises(RuntimeError) as caught:
            sft_here(folder, rows=100 + rank)
        return str(caught.value)

    return run_ranks(2, on_rank)


def test_sft_ranks_verify_before_training(ours, tmp_path):
    for message in ours(_sft_on_unequal_data, tmp_path):
        assert "disagree on the loader's dataset length" in message


def _handler_around_torchdata():
    from torchdata.stateful_dataloader import StatefulDataLoader
    from verl.utils.checkpoint import CheckpointHandler, OrchestrationMode

    loader = StatefulDataLoader(range(4))
    assert not isinstance(loader, seekloader.DataLoader)  # Only verl is patched.
    handler = CheckpointHandler(None, loader, default_local_dir="", mode=OrchestrationMode.RAY)
    handler.load_checkpoint()


def test_a_trainer_that_builds_another_loader_is_refused(ours):
    with pytest.raises(ChildProcessError, match="this trainer built a torchdata"):
        ours(_handler_around_torchdata)


def _ray_variables():
    from verl.trainer.main_ppo import get_ppo_ray_runtime_env

    return get_ppo_ray_runtime_env()["env_vars"]


def test_the_variable_is_passed_on_to_ray_actors(stock, ours):
    assert ours(_ray_variables) == {**stock(_ray_variables), VARIABLE: MODULE}


def _actor_variables(running=False, of_job=None, of_config=None):
    """verl's `run_ppo` over a stand-in for Ray: what its trainer's actor gets."""
    from omegaconf import OmegaConf
    from ray.runtime_env.runtime_env import _merge_runtime_env
    from verl.trainer import main_ppo

    def environment(value):
        return {"env_vars": {VARIABLE: value}} if value else {}

    job, actor = environment(of_job), {}

    def init(runtime_env, **_):
        merged = _merge_runtime_env(job, runtime_env)
        assert merged is not None, "Ray refuses a variable that the job and the driver both set."
        job.update(merged)

    class Runner:
        def options(runtime_env):
            actor.update(runtime_env["env_vars"])
            return Runner

        remote = mock.Mock()

    config = OmegaConf.load(Path(main_ppo.__file__).parent / "config/_generated_ppo_trainer.yaml")
    config.ray_kwargs.ray_init = {"runtime_env": environment(of_config)}
    submitted = {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": job})}
    with (
        mock.patch.dict(os.environ, {} if running else submitted),
        mock.patch.multiple(
            "ray",
            init=init,
            get=mock.Mock(),
            is_initialized=lambda: running,
            get_runtime_context=lambda: SimpleNamespace(runtime_env=job),
        ),
    ):
        main_ppo.run_ppo(config, task_runner_class=Runner)
    Runner.remote.assert_called_once()
    return {**job.get("env_vars", {}), **actor}.get(VARIABLE)


def test_the_trainers_actor_gets_the_variable_however_ray_was_started(ours):
    for running in (False, True):
        assert ours(_actor_variables, running) == MODULE
        assert ours(_actor_variables, running, f"other,{MODULE}") == f"other,{MODULE}"
    assert ours(_actor_variables, True, "other") == f"other,{MODULE}"


def test_a_setting_that_keeps_our_module_from_the_actor_is_refused(ours):
    for where, settings in (("Ray job's", ("other", None)), ("ray_init's", (None, "other"))):
        with pytest.raises(ChildProcessError, match=f"would use verl's own loader: .*{where}"):
            ours(_actor_variables, False, *settings)


def _entry_point_after_ray():
    import hydra
    import ray

    os.environ[VARIABLE] = MODULE
    hydra.main = lambda **_: lambda main: lambda: None
    ray.is_initialized = lambda: True
    ray.get_runtime_context = lambda: SimpleNamespace(runtime_env={})
    with pytest.raises(RuntimeError) as caught:
        runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)
    return str(caught.value)


def test_an_entry_point_that_runs_as_the_program_after_ray_has_started_is_refused(before_verl):
    assert "Ray was started before" in before_verl(_entry_point_after_ray)


def _loader_of_the_program(name, as_script):
    import hydra

    os.environ[VARIABLE] = MODULE
    hydra.main = lambda **_: lambda main: lambda: None
    if as_script:
        folder = importlib.util.find_spec("verl").submodule_search_locations[0]
        found = runpy.run_path(f"{folder}/trainer/{name}.py", run_name="__main__")
    else:
        found = runpy.run_module(f"verl.trainer.{name}", run_name="__main__", alter_sys=True)
    return found["StatefulDataLoader"].__module__


@pytest.mark.parametrize(
    ("name", "as_script"),
    [("sft_trainer", False), ("sft_trainer_ray", False), ("sft_trainer", True)],
)
def test_an_sft_trainer_that_runs_as_the_program_is_patched(before_verl, name, as_script):
    assert before_verl(_loader_of_the_program, name, as_script).startswith(MODULE)


def _import_ours_last(folder):
    verl_runs.import_verl(patched=False)
    importlib.import_module(MODULE)
    run = {"until": 14, "train_max_samples": 97}
    whole = ppo("v0", folder, **run)
    return whole, ppo("v0", folder, resume=at(folder, 12), **run)


def test_it_may_be_imported_after_the_trainers(before_verl, tmp_path):
    whole, rest = before_verl(_import_ours_last, tmp_path)
    assert whole.sampler.startswith("seekloader")
    assert rest.rows == whole.rows[12:]


def _import_other_verl(folder, source):
    module = folder / "verl/trainer/ppo/ray_trainer.py"
    module.parent.mkdir(parents=True)
    module.write_text(source)
    (folder / "verl/__init__.py").write_text(f"__version__ = '7.0'\nimport {MODULE}")
    sys.path.insert(0, str(folder))
    with pytest.raises(RuntimeError) as caught:
        importlib.import_module("verl.trainer.ppo.ray_trainer")
    return str(caught.value)


@pytest.mark.parametrize(
    ("source", "lacking"),
    [
        ("class RayPPOTrainer: _load_checkpoint = None", "ray_trainer.StatefulDataLoader"),
        ("StatefulDataLoader = None", "ray_trainer.RayPPOTrainer"),
        ("StatefulDataLoader = None\nclass RayPPOTrainer: ...", "RayPPOTrainer._load_checkpoint"),
    ],
)
def test_a_version_without_a_seam_is_refused(tmp_path, source, lacking):
    message = run_apart(_import_other_verl, tmp_path, source)
    assert f"{lacking}, which verl 7.0 does not have" in message


def test_the_example(tmp_path):
    example = Path(__file__).parents[2] / "examples/verl_resume.py"
    done = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("the same prompts as the unbroken run") == 2


def test_the_batch_size_cannot_be_assigned():
    def check():
        loader = importlib.import_module(MODULE).DataLoader(range(8), batch_size=2)
        with pytest.raises(RuntimeError, match="counted this run's steps"):
            loader.batch_size = 4

    run_apart(check)
