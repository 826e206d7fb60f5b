"""The `study._target_` of `experiment=bridge_pretrained`."""

from w2s_torch.cli.components import load_data, read_learner, read_source, select_teacher
from w2s_torch.cli.instantiation import instantiate_node
from w2s_torch.cli.job import Job
from w2s_torch.cli.trainer_settings import read_trainer
from w2s_torch.experiments.pretrained_bridge import StudentSpec, compare_students
from w2s_torch.loop.runner import FitRunner
from w2s_torch.reporting.plots import style
from w2s_torch.reporting.plots.pretrained_bridge import plot_students
from w2s_torch.utils.distributed import SINGLE_PROCESS

_STUDENT_KEYS = {"probe": "strong", "ntk": "study.ntk", "lora": "study.lora", "full": "study.full"}


def run_pretrained_bridge(
    job: Job, ntk: object, lora: object, full: object, relabel: object
) -> None:
    """Run the experiment. The arguments are the configs of three students and of one method."""
    settings = job.settings
    job.outputs.check_names(f"bridge.{suffix}" for suffix in ("csv", "png", "pdf"))
    weak, source = read_learner(settings, "weak"), read_source(settings)
    learners = {name: read_learner(settings, key) for name, key in _STUDENT_KEYS.items()}
    method = instantiate_node(settings.read("study.relabel"), "study.relabel")
    trainer = read_trainer(settings, is_distributable=False)
    pseudolabels = settings.read("pseudolabels")
    settings.check_unused("experiment=bridge_pretrained does not read it")

    features, raw = (
        load_data(source, weak, learners[name], SINGLE_PROCESS) for name in ("probe", "full")
    )
    students = {
        name: StudentSpec(features if name == "probe" else raw, learner)
        for name, learner in learners.items()
    }
    students["relabel"] = StudentSpec(raw, learners["full"], method)
    runner = FitRunner(raw.task, trainer, fit_cache=job.fit_cache, tracker=job.tracker)
    table = compare_students(select_teacher(settings, raw, weak), students, pseudolabels, runner)
    table.to_csv(job.outputs.staging / "bridge.csv")
    print(table.to_string(float_format="{:.4f}".format))
    with style.use_style():
        figure = plot_students({"One teacher and one pool": table})
        style.save_figure(figure, job.outputs.staging / "bridge")
