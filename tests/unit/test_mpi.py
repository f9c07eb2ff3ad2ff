"""Where mpi4py is installed, a plain Trainer starts MPI. One with a strategy of ours must not."""

from pathlib import Path

from tests.searches import run_python, write_script


def test_a_strategy_by_name_leaves_mpi_alone():
    for folder in ("mpi4py", "mpi4py-4.1.0.dist-info"):
        Path(folder).mkdir()
    write_script("Name: mpi4py\nVersion: 4.1.0\n", "mpi4py-4.1.0.dist-info/METADATA")
    write_script("", "mpi4py/__init__.py")
    write_script("raise RuntimeError('cannot load MPI library')", "mpi4py/MPI.py")
    source = """
        import pickle
        import lightning.pytorch, pytorch_lightning, pytest
        import lightning_tune_dp

        for pl in (lightning.pytorch, pytorch_lightning):
            for name in ("tune_ddp", "TUNE_DDP_split_batches", "tune_fsdp"):
                trainer = pl.Trainer(strategy=name, accelerator="cpu", logger=False)
                assert isinstance(trainer.strategy, lightning_tune_dp.TuneDDPStrategy)
                assert b"_registration" not in pickle.dumps(trainer)
            with pytest.raises(RuntimeError, match="cannot load MPI"):
                pl.Trainer(strategy="ddp", accelerator="cpu", logger=False)
    """
    run_python(write_script(source))
