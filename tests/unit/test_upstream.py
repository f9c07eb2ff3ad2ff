"""The private names of other libraries that the package relies on. After an upgrade, look here first."""

import ast
import operator
import re
import sys
import types
from pathlib import Path

import hydra.core.singleton
import omegaconf
import optuna
import pytest
import ray.experimental.internal_kv
import ray.train._internal.storage
import ray.tune
import torch
import torchmetrics
from ray.air.execution._internal.tracked_actor_task import TrackedActorTask
from ray.tune.execution.tune_controller import TuneController
from torch import nn
from torch.distributed.fsdp import fully_shard

import lightning_tune_dp
from lightning_tune_dp import TuneDDPStrategy, _upstream, run_on_ranks
from lightning_tune_dp._lightning.internals import construction
from lightning_tune_dp._ranks.internals import ray_internals, torch_internals
from tests.marks import HAS_TORCHSCRIPT
from tests.models import Regression, build, loader, trainer_for
from tests.steps import Fused

PACKAGE = Path(lightning_tune_dp.__file__).parent
HOMES = [*sorted(PACKAGE.glob("*/internals/[a-z]*.py")), PACKAGE / "_optuna/internals.py"]
EVALUATION = "_evaluation_step _has_run _is_sequential _results _seen_batches_per_dataloader _store_dataloader_outputs"
LOADING = "_combined_loader _data_fetcher _data_source"
OF_LIGHTNING = {
    "trainer": "_accelerator_connector _default_root_dir _detect_anomaly _loggers _results _run_stage _teardown",
    "trainer._callback_connector": "_attach_model_logging_functions",
    "trainer._accelerator_connector": "_accelerator_flag _check_and_init_precision _lazy_init_strategy "
    "_check_config_and_set_final_flags _cluster_environment_flag _num_nodes_flag _parallel_devices checkpoint_io",
    "trainer._checkpoint_connector": "_loaded_checkpoint _select_ckpt_path",
    "trainer._data_connector": "_datahook_selector",
    "trainer._logger_connector": "_callback_metrics _current_fx _first_loop_iter _logged_metrics "
    "_progress_bar_metrics on_batch_end on_epoch_end",
    "trainer._signal_connector": "_original_handlers _sigterm_notifier_fn received_sigterm",
    "trainer.fit_loop": f"_last_train_dl_reload_epoch _load_combined_loader_states _restarting {LOADING}",
    "trainer.fit_loop._combined_loader": "_flattened _iterator _limits _mode",
    "trainer.fit_loop._data_fetcher": "_start_profiler _stop_profiler done fetched length",
    "trainer.fit_loop.epoch_loop": "_num_ready_batches_reached _on_after_fetch _on_before_fetch _results "
    "_should_accumulate _should_check_val_fx",
    "trainer.fit_loop.epoch_loop.automatic_optimization": "_make_closure _training_step",
    "trainer.fit_loop.epoch_loop.val_loop": f"_last_val_dl_reload_epoch {EVALUATION} {LOADING}",
    "trainer.predict_loop": f"_predict_step _predictions {LOADING}",
    "trainer.lightning_module": "_call_impl _compiled_call_impl _compiler_ctx _current_fx_name _device "
    "_metric_attributes _on_before_batch_transfer",
    "strategy": "_checkpoint_io _configure_launcher _ddp_comm_hook _ddp_kwargs _launcher _layer_sync "
    "_lightning_module _lightning_optimizers _model _model_averager _optimizers _register_ddp_hooks _setup_model "
    "_timeout",
    "wrapper": "_strategy",
    "closure": "_backward_fn _step_fn _zero_grad_fn",
    "entry": "_computed _forward_cache",
    "logger": "_experiment _root_dir _save_dir _version",
    "finder": "_early_exit",
    "pruning": "_original_layers",
    "pl.loops.fit_loop": "_set_sampler_epoch",
    "pl.overrides.distributed": "_IndexBatchSamplerWrapper",
    "pl.trainer.call": "_call_callback_hooks _call_lightning_module_hook _call_teardown_hook _interrupt",
    "pl.tuner.lr_finder": "_LRCallback",
    "pl.utilities.exceptions": "_TunerExitException",
}
SINCE_LIGHTNING_2_6 = {
    "trainer.fit_loop.epoch_loop": "_broadcast_sigterm_tensor _skip_next_val",
    "trainer": "_last_val_time _val_check_time_interval",
}
OF_TORCH = {
    "attention": "_buffers _forward_hooks _forward_pre_hooks _modules _parameters _reset_parameters",
    "compiled": "_torchdynamo_orig_callable",
    "disabled": "_torchdynamo_disable",
    "ddp": "_inside_ddp_forward _remove_autograd_hooks",
    "ignoring": "_ddp_params_and_buffers_to_ignore",
    "backend": "_get_sequence_number_for_group _set_default_timeout",
    "group": "_device_types _get_backend",
    "loader._iterator": "_shutdown_workers _workers",
    "mean": "_input_metadata _saved_reduction",
    "custom": "_forward_cls",
    "operation": "_schema",
    "torch": "_add_batch_dim _dynamo _foreach_norm _remove_batch_dim",
    "torch._C": "_DisableTorchDispatch _are_functorch_transforms_active _autograd _functorch",
    "torch._C._autograd": "_get_current_graph_task_keep_graph",
    "torch.autograd.forward_ad": "_current_level",
    "torch.utils.checkpoint": "_StopRecomputationError",
    "optimizer.step": "_wrapped_by_lr_sched",
    "rnn": "_flat_weight_refs _flat_weights _flat_weights_names",
    "scheduler": "_last_lr _schedulers",
    "sharded": "_fsdp_use_orig_params _get_fsdp_state _is_fsdp_managed_module",
    "sharding": "_post_forward_hook_handle _pre_forward_hook_handle",
    "storage": "_untyped_storage",
    "tensor": "_backward_hooks _base _post_accumulate_grad_hooks _version",
    "torch.autograd.Variable": "_execution_engine",
    "torch.distributed._composable_state": "_module_state_mapping",
    "torch.distributed.distributed_c10d": "_abort_process_group _get_default_group _world",
    "torch.nn.modules.module": "_global_forward_hooks _global_forward_pre_hooks",
    "torch.nn.utils.parametrize": "_cache _cache_enabled",
    "torch.nn.modules.batchnorm": "_BatchNorm",
    "torch.overrides": "_get_current_function_mode _pop_mode_temporarily",
    "torch.utils": "_pytree",
    "torch.utils._python_dispatch": "_disable_current_modes",
}
OF_TORCHSCRIPT = {"scripted": "_concrete_type"}
SINCE_TORCH_2_11 = {"mesh": "_pg_registry"}
OF_THE_OTHERS = {
    "metric": "_cache _computed _defaults _device _enable_grad _reductions _should_unsync _to_sync _update_count "
    "_update_signature",
    "ray._private.worker": "_global_node",
    "ray.experimental.internal_kv": "_internal_kv_del _internal_kv_get _internal_kv_list _internal_kv_put",
    "ray.train._internal.storage.StorageContext": "_update_checkpoint_index",
    "ray.train._internal.session": "_TrainingResult _session",
    "controller": "_actor_cache _actor_to_trial _callbacks _on_saving_result _resetting_trials _schedule_trial_stop "
    "_schedule_trial_train _set_trial_status _started_actors",
    "controller._actor_manager": "_actor_task_failed _actor_task_resolved _live_actors_to_ray_actors_resources "
    "_resource_manager",
    "task": "_on_error _tracked_actor",
    "sys": "_current_frames",
    "accuracy": "_accuracy_reduce",
    "trial": "_trial_id",
    "trial.study": "_pop_waiting_trial_id _stop_flag _storage _thread_local",
    "trial.study.sampler": "_get_unvisited_grid_ids",
    "optuna.progress_bar": "_ProgressBar",
    "optuna.storages": "_heartbeat",
    "omegaconf.basecontainer.BaseContainer": "_resolvers",
    "config": "_flags_cache",
    "hydra.core.singleton.Singleton": "_instances",
}
NO_ATTRIBUTES = {
    "_hooks",
    "_loops",
    "_raw_saved_",
    "_registry",
    "_saved_",
    "_skip_once",
    "_upstream",
    "_restart_loaders",
}
OF_TRANSFORMERS = {"_CAN_RECORD_REGISTRY", "_can_record_outputs"}
"""The test of hidden states in test_transformers.py fails without them."""


def gone(table, **objects):
    roots = types.SimpleNamespace(**objects)
    owners = {path: operator.attrgetter(path)(roots) for path in table}
    return [f"{path}.{name}" for path in table for name in table[path].split() if not hasattr(owners[path], name)]


def test_lightning_has_each_name_on_its_object(pl):
    class Model(Regression):
        def on_train_end(self):
            table = OF_LIGHTNING, SINCE_LIGHTNING_2_6 if pl.__version__ >= "2.6" else {}
            objects = {"strategy": pl.strategies.DDPStrategy(), "finder": pl.callbacks.LearningRateFinder()}
            objects["closure"] = self.trainer.fit_loop.epoch_loop.automatic_optimization._make_closure({}, None, 0)
            objects["wrapper"] = self.optimizers()
            objects["pruning"] = pl.callbacks.ModelPruning("l1_unstructured")
            objects["logger"] = pl.loggers.CSVLogger(".")
            entry = self.trainer._results["training_step.train_loss"]
            self.gone = [gone(each, trainer=self.trainer, pl=pl, entry=entry, **objects) for each in table]

    trainer_for(pl, None, max_epochs=1).fit(model := build(pl, Model), loader(2, 2), loader(2, 2))
    assert model.gone == [[], []]


def test_torch_has_each_name_on_its_object():
    def look():
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
        fully_shard(sharded := nn.Linear(2, 2), mesh=(mesh := torch.distributed.init_device_mesh("cpu", (1,))))
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(ignoring := nn.Module(), [])
        iter(data := loader(2, 2, num_workers=1, persistent_workers=True))
        missing = gone(
            OF_TORCH
            | (OF_TORCHSCRIPT if HAS_TORCHSCRIPT else {})
            | (SINCE_TORCH_2_11 if torch.__version__ >= "2.11" else {}),
            scripted=HAS_TORCHSCRIPT and torch.jit.script(nn.Linear(1, 1)),
            rnn=nn.GRU(1, 1),
            attention=nn.MultiheadAttention(2, 1),
            compiled=torch.compile(lambda: None, backend="eager"),
            disabled=torch.compiler.disable(lambda: None),
            ddp=nn.parallel.DistributedDataParallel(nn.Linear(1, 1)),
            ignoring=ignoring,
            backend=torch.distributed.group.WORLD._get_backend(torch.device("cpu")),
            group=torch.distributed.group.WORLD,
            loader=data,
            mesh=mesh,
            mean=nn.functional.mse_loss(*torch.ones(2, 1, requires_grad=True)).grad_fn,
            custom=Fused.apply(*torch.ones(2, 1, requires_grad=True)).grad_fn,
            operation=torch.ops.aten.mean.default,
            optimizer=optimizer,
            scheduler=torch.optim.lr_scheduler.ChainedScheduler([torch.optim.lr_scheduler.StepLR(optimizer, 1)]),
            sharded=sharded,
            sharding=fully_shard.state(sharded),
            storage=torch_internals.typed(torch.UntypedStorage(1), torch.uint8),
            tensor=torch.ones(1),
            torch=torch,
        )
        torch_internals.stop_workers(data)
        return missing

    assert run_on_ranks(look, devices=1) == []


def test_the_other_libraries_have_each_name_on_its_object(tmp_path, monkeypatch):
    trial = optuna.create_study(sampler=optuna.samplers.GridSampler({"x": [0]})).ask()
    modules = {"ray": ray, "sys": sys, "optuna": optuna, "omegaconf": omegaconf, "hydra": hydra}
    monkeypatch.setattr(ray.train._internal.storage, "_get_ray_train_session_dir", lambda: str(tmp_path))
    monkeypatch.setenv("TUNE_MAX_PENDING_TRIALS_PG", "1")  # or the controller asks a cluster
    storage = ray.train._internal.storage.StorageContext(str(tmp_path), "search")
    modules |= {"controller": TuneController(storage=storage), "task": TrackedActorTask(None)}
    modules["accuracy"] = sys.modules["torchmetrics.functional.classification.accuracy"]
    config = sys.modules["omegaconf"].OmegaConf.create()
    assert gone(OF_THE_OTHERS, metric=torchmetrics.SumMetric(), trial=trial, config=config, **modules) == []


def private_names(path):
    """Attributes, imports and strings that start with an underscore, other than those that the file defines."""
    tree, found, own = ast.parse(path.read_text()), set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            (own if is_own and isinstance(node.ctx, ast.Store) else found).add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.add(node.value)
        elif isinstance(node, (ast.FunctionDef, ast.alias)):
            found.add(node.name)
    return {name for name in found - own if re.fullmatch(r"_[A-Za-z]\w*", name)}


def test_the_tables_above_are_complete():
    tables = (OF_LIGHTNING, SINCE_LIGHTNING_2_6, OF_TORCH, OF_TORCHSCRIPT, SINCE_TORCH_2_11, OF_THE_OTHERS)
    checked = {name for table in tables for path, names in table.items() for name in (*path.split("."), *names.split())}
    assert set().union(*map(private_names, HOMES)) - checked == NO_ATTRIBUTES | OF_TRANSFORMERS


def test_the_other_files_use_no_private_attribute_of_another_object():
    allowed = {"_getframe", "_current_frames", "_exit", "_replace", "_reset_state"}  # Python's own, and accelerate's
    defined = {
        name
        for path in PACKAGE.rglob("*.py")
        for name in re.findall(r"self\.(_\w+)(?::.*)? = |def (_\w+)", path.read_text())
        for name in name
    }
    for path in set(PACKAGE.rglob("*.py")) - set(HOMES):
        used = {
            node.attr
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Attribute)
            and re.fullmatch(r"_[a-z]\w*", node.attr)
            and getattr(node.value, "id", "") != "self"
        }
        assert not used - allowed - defined, path


def test_a_change_upstream_stops_the_program(pl, monkeypatch):
    with (
        pytest.raises(RuntimeError, match=r"SimpleNamespace\.gone`"),
        _upstream.replaced(types.SimpleNamespace(), "gone", 1),
    ):
        pass
    monkeypatch.setattr(construction, "BINDING_METHOD", "renamed")
    with pytest.raises(RuntimeError, match=r"relies on the Trainer handing its strategy the accelerator"):
        trainer_for(pl, 2, strategy=TuneDDPStrategy())
    assert ray_internals.tune_session() is None
    monkeypatch.delitem(sys.modules, "ray.train._internal.session")
    with pytest.raises(RuntimeError, match="keeping its session"):
        ray_internals.tune_session()
