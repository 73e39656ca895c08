import typer

from benchmarks.checkout import export_python_path
from benchmarks.planner.fitting import fit
from benchmarks.planner.large_trace import large_trace
from benchmarks.planner.live import live
from benchmarks.planner.predictions import runs
from benchmarks.planner.scaling import scaling
from benchmarks.planner.speed import speed
from benchmarks.planner.splitwise import splitwise
from benchmarks.planner.vllm_runs import vllm_run

if __name__ == "__main__":
    export_python_path()
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    for command in (splitwise, vllm_run, runs, fit, live, speed, large_trace, scaling):
        app.command()(command)
    app()
