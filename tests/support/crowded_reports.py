"""Reports with far more in them than a screen holds, under names that are hard to show."""

from dataclasses import replace

from layerlag.diagnose.model.values import Skipped
from layerlag.diagnose.report import explanation as why
from layerlag.diagnose.report import optimization, run, scan
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.diagnosis import DeploymentSummary, StepCount
from layerlag.diagnose.report.loading import load_report

from support.saved_reports import FOLDER

# Every name lies between these, so that a test can see where one was broken.
OPENS, CLOSES = "«", "»"
NAMINGS = {
    "short": "c{}",
    "hub": "base_model.model.vision_model.encoder.layers.{}.self_attn.out_proj.lora_A.default.weight",
    "deep": "/mnt/shared/experiments/2031-ablations/" + "a-long-folder/" * 9 + "run-{}/model.safetensors",
    "spaced": "My Models/the second try/final layer {} copy",
    "wide": "模型/编码器" * 6 + "{}/e\u0301",
    "markup": "a|b\\|`c`` <img src=x> @octocat #1 *x* [l](http://x.y) www.x.com :smile: $x$ &amp; ~~{}\n# h",
}
COMMAND = (
    "layerlag clean model.onnx -o model-clean.onnx --input first.npz --input second.npz --deploy openvino"
)


def naming(kind):
    return lambda index: OPENS + NAMINGS[kind].format(index) + CLOSES


def stored(command):
    return load_report(FOLDER / f"{command}.json")


def finding(code, severity="advice", **fields):
    fields = {"kind": "layout", "message": f"The long story of {code}. And more of it.", **fields}
    return Finding(code=code, severity=severity, **fields)


def breakdown(name):
    shares = [
        why.TimeShare(name=name(i), seconds=0.1 / i, share=0.2 / i, layers=3, flops=9) for i in range(1, 30)
    ]
    laggard = {"op": "Conv", "seconds": 0.01, "bound": "memory", "efficiency": 0.07, "lost_seconds": 0.009}
    return why.Breakdown(
        engine="onnxruntime",
        seconds=0.5,
        profiled_seconds=0.52,
        blocks=shares,
        operators=[replace(share, name=f"Op{index}") for index, share in enumerate(shares[:6])],
        overhead=[why.Overhead(kind="reorders", seconds=0.07, share=0.14, nodes=4)],
        laggards=[why.Laggard(layer=name(index), **laggard) for index in range(3)],
        padding=why.PaddingWaste(input=name(0), positions=400, padded=100, projected_seconds=0.125),
        conclusion="It reaches 40% of what this CPU allows.",
    )


def diagnosis(name, command="diagnose", stalled=True):
    report = stored(command)
    layer, cause = report.layers[0], report.causes[0]
    advice = [
        finding(
            f"a{i}", headline=f"Flaw {i}", layers=[name(i)], speedup=1 + i / 10, command=f"{COMMAND} -x{i}"
        )
        for i in range(1, 6)
    ]
    blame = f"Tiny values in {name(0)} cause 9 subnormal operations in {name(1)}."
    problem = finding("subnormal-weight", "problem", kind="subnormal", message=blame, command=COMMAND)
    row = {
        "flushed": False,
        "projected_slowdown": 2.0,
        "seconds": 0.01,
        "lanes": 8,
        "max_output_change": None,
    }
    return replace(
        report,
        model=name(0),
        summary=replace(report.summary, verdict=f"Subnormals slow this model, because of {name(0)}."),
        inputs=replace(report.inputs, synthetic=True, shapes={name(i): [1, 12, 128, 64] for i in range(24)}),
        layers=[replace(layer, name=name(i), subnormal_ops=10**7 - i) for i in range(60)],
        causes=[replace(cause, tensor=name(i), path=[name(j) for j in range(i + 1)]) for i in range(20)],
        skipped=[Skipped(name(i), "its operator is unknown", True) for i in range(9)],
        findings=[*[problem] * stalled, *advice],
        notes=[f"Something was assumed about {name(i)}, and it takes a while to say what." for i in range(7)],
        breakdown=breakdown(name),
        steps=[StepCount(step=step, subnormal_ops=max(step - 400, 0) * 1000) for step in range(600)],
        deployments=[
            DeploymentSummary(engine=engine, subnormal_ops=123_456, basis="hardware", **row)
            for engine in ("onnxruntime", "openvino")
        ],
    )


def comparison(name):
    report = diagnosis(name, "compare")
    return replace(
        report,
        first_difference=name(1),
        conclusion=f"In {name(1)}, the cost follows the activations.",
        pairs=[replace(report.pairs[0], name=name(i), slow_ops=10**7, fast_ops=i) for i in range(30)],
        swaps=[replace(swap, layer=name(1)) for swap in report.swaps[:4]],
    )


def scanned(name, count):
    tensor = next(tensor for tensor in stored("scan").files[0].tensors if tensor.suspect)
    tensors = [replace(tensor, name=name(index)) for index in range(30)]
    files = [scan.FileScan(path=name(i), format="safetensors", tensors=tensors) for i in range(count)]
    findings = [
        finding("stored", severity, message=f"{file.path} has some, in {name(0)}.", fix=f"To know: {COMMAND}")
        for file in files
        for severity in ("suspect", "note")
    ]
    skipped = [scan.ForeignModel(path=name(index), reason="an MNN model") for index in range(count - 1)]
    return scan.Scan(files=files, findings=findings, skipped=skipped)


def cleaning(name):
    report = stored("clean")
    changes = [replace(report.changes[0], tensor=name(index)) for index in range(50)]
    return replace(report, output=name(0), companions=[name(i) for i in range(20)], changes=changes)


def optimized(name):
    state = {"samples": [], "operators": {"Conv": 9}, "subnormal_ops": 5, "projected_slowdown": 1.2}
    return optimization.Optimization(
        model=name(0),
        output=name(1),
        summary=optimization.OptimizeSummary(
            verdict="2.00× faster.", engine="onnxruntime", baseline="it", target="host", interval=(1.9, 2.1)
        ),
        rewrites=[
            optimization.KeptRewrite(name=f"pass-{i}", layers=[name(i)], speedup=1.1) for i in range(20)
        ],
        dropped=[optimization.DroppedRewrite(name=f"pass-{i}", reason="it was slower") for i in range(20)],
        changes=cleaning(name).changes,
        before=optimization.ModelState(seconds=0.2, **state),
        after=optimization.ModelState(seconds=0.1, **state),
    )


def watched(name):
    places = [run.Place(library="lib.so", symbol=name(i), line=name(i), subnormal_ops=9) for i in range(50)]
    gaps = [finding(f"gap{i}", "suspect", message=f"Not watched: child {i}.") for i in range(30)]
    summary = run.RunSummary(subnormal_ops=450, basis="partial", exit_code=0)
    return run.RunReport(summary=summary, places=places, findings=gaps)


CROWDED = {
    "stalled": diagnosis,
    "healthy": lambda name: diagnosis(name, stalled=False),
    "compare": comparison,
    "one file": lambda name: scanned(name, 1),
    "many files": lambda name: scanned(name, 40),
    "clean": cleaning,
    "optimize": optimized,
    "run": watched,
}
