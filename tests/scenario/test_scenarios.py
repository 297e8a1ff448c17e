import json

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CONFIGS, ROOT, cli, write

from cluster import Cluster, ConfigError
from cluster.events import History, StepFinished
from cluster.scenario.runner import run_scenario
from cluster.scenario.scenario import STEP_KINDS, Scenario
from cluster.scenario.schema import schema
from cluster.topology.fields import fields_of

HEAD = "cluster: {jobs: {worker: 2, ps: 1}}\nsteps:\n"
EXAMPLES = [CONFIGS / f"{name}.yaml" for name in ("tour", "functions", "parallel", "clients", "membership", "faults")]
CLEAN = """\
cluster:
  jobs: {worker: 1}
steps:
  - tensor: {name: x, value: [0.001, 2.0], dtype: float64, task: worker:0}
  - read: x
    timeout: 30
  - op: {type: Div, inputs: [1, 0], task: worker:0}
    raises: INVALID_ARGUMENT
"""


def play(tmp_path, text, **options):
    path = tmp_path / "s.yaml"
    path.write_bytes(text if isinstance(text, bytes) else (HEAD + text).encode())
    history = History()
    run_scenario(Scenario.load(str(path)), history, **options)
    return [event for event in history.events if isinstance(event, StepFinished)]


OTHER_WAYS = [["--async"], ["--in-process"], ["--in-process", "--async"]]


@pytest.mark.parametrize(
    "options", [[], *(pytest.param(way, marks=pytest.mark.slow) for way in OTHER_WAYS)], ids=" ".join
)
def test_examples_pass(options):
    # Only the last pauses a task.
    examples = EXAMPLES[:-1] if "--in-process" in options else EXAMPLES
    assert cli("run", *options, *examples).stdout.count("PASSED") == len(examples)


def test_every_step_has_an_example():
    used = {entry.step.verb() for path in CONFIGS.glob("*.yaml") for entry in Scenario.load(str(path)).entries}
    assert STEP_KINDS.keys() - used == set()


def test_published_schema_is_current_and_fits_the_examples():
    assert json.loads((ROOT / "docs/schema.json").read_text()) == json.loads(json.dumps(schema()))
    validator = jsonschema.Draft7Validator(schema())
    for path in CONFIGS.glob("*.yaml"):
        validator.validate(json.loads(json.dumps(yaml.safe_load(path.read_text()))))
    for bad in ({"steps": [{"tensr": {}}]}, {"steps": [{"tensor": {"name": "x"}}]}, {"cluster": {"jobs": {"a": 0}}}):
        assert not validator.is_valid(bad)


def test_failure_shows_file_line_wanted_and_got(tmp_path):
    path = write(tmp_path / "wrong.yaml", (CONFIGS / "tour.yaml").read_text().replace("[15, 22]", "[15, 23]"))
    output = cli("run", path, status=1).stdout
    assert f"{path}:8: the value of q is not as expected" in output
    assert "wanted: [[7., 10.], [15., 23.]]" in output
    assert "got:    [[7., 10.], [15., 22.]]" in output


@pytest.mark.parametrize(
    ("tensor", "expectation", "passes"),
    [
        ("value: [1, 2]", "value: [1.0, 2.0], shape: [2], dtype: INT32", True),
        ("value: [1, 1]", "value: 1", False),
        ("value: 2", "value: 2.5", False),
        ("value: 1", "task: worker:1", False),
        ("value: 1", "shape: [1]", False),
        ("value: 1", "dtype: int64", False),
        ("value: 1.0", "value: 1.001", False),
        ("value: 1.0", "value: 1.001, tolerance: 1e-2", True),
        ("value: 1e-20", "value: 0", False),
        ("value: [.nan, -.inf]", "value: [nan, -inf]", True),
        ("value: 9007199254740993", "value: 9007199254740992, tolerance: 0", False),
        ("value: [007, no], dtype: string", "value: ['007', 'no']", True),
        ("value: '7', dtype: string", "value: 007", False),
        ("value: true", "value: TRUE", True),
        ("value: 1", "value: one", False),
        ("value: 3", "one_of: [2, 3]", True),
    ],
)
def test_expect(tmp_path, running, tensor, expectation, passes):
    steps = play(
        tmp_path, f"- tensor: {{name: x, task: ps:0, {tensor}}}\n- expect: {{name: x, {expectation}}}", cluster=running
    )
    assert [step.failure is None for step in steps] == [True, passes]


@pytest.fixture(scope="module")
def running(tf_cluster_factory):
    with tf_cluster_factory({"worker": 2, "ps": 1}) as cluster:
        yield cluster


def test_raises_fails_on_success_and_on_another_code(tmp_path, running):
    for inputs, got in (("[1, 1]", "no error"), ("[1, 0]", "INVALID_ARGUMENT")):
        (step,) = play(
            tmp_path,
            f"- op: {{type: Div, inputs: {inputs}, task: ps:0}}\n  raises: [ABORTED, INTERNAL]",
            cluster=running,
        )
        assert (step.failure.wanted, step.failure.got) == ("ABORTED or INTERNAL", got)


def test_asynchronous_failure_is_not_lost(tmp_path, running):
    steps = play(
        tmp_path, "- op: {type: Div, inputs: [1, 0], task: ps:0}\n- sleep: 0", cluster=running, asynchronous=True
    )
    assert "The asynchronous step on line 3 failed" in steps[-1].failure.reason


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        ("---\n" + CLEAN + "...\n\n").encode(),
        CLEAN.replace("0.001", "1e-3")
        .replace("float64", "Float64")
        .replace("INVALID_ARGUMENT", "InvalidArgument")
        .encode(),
        CLEAN.replace("0.001", '"0.001"').replace("worker: 1", "worker: '1'").replace("[1, 0]", '["1", "0"]').encode(),
        b"\xef\xbb\xbf" + json.dumps(yaml.safe_load(CLEAN), indent="\t").encode(),
    ],
    ids=["clean", "bom-crlf", "utf-16", "markers", "spellings", "quoted", "json-tabs"],
)
def test_files_as_people_save_them(tmp_path, running, content):
    results = [step.result for step in play(tmp_path, content, cluster=running)]
    assert results == ["", "[1.e-03, 2.e+00]", "raised INVALID_ARGUMENT"]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("- tensr: {}", r":3: steps\[0\].tensr: unknown step 'tensr'; did you mean 'tensor'"),
        ("- tensor:\n    name: x\n    valeu: 1", r":5: steps\[0\].tensor.valeu: .*did you mean 'value'"),
        ("- tensor: {name: x}", ":3: .*'value' is missing"),
        (
            "- tensor: {name: x, value: 1, task: worker:2}",
            "tensor.task: unknown task 'worker:2'; did you mean 'worker:",
        ),
        ("- op: {type: Matmul}", "op.type: unknown op 'Matmul'; did you mean 'MatMul'"),
        ("- tensor: {name: first, value: 1}\n- read: frist", ":4: .*unknown name 'frist'; did you mean 'first'"),
        ("- tensor:\n    name: x\n    value:\n    - [1, 2]\n    - [3]", r":7: .*value\[1\]: the value is ragged"),
        ("- tensor: {name: x, value: [1, 2o]}", "'2o' is not a number"),
        ("- tensor: {name: x, value: 1.5, dtype: int32}", "1.5 does not fit int32"),
        ("- tensor: {name: x, name: y}", ":3: duplicate key 'name'"),
        ("- kill: ps:0\n  raises: UNAVALABLE", ":4: .*did you mean 'UNAVAILABLE'"),
        ("- kill: ps:0\n  timeout: soon", ":4: .*not a duration"),
        ("- kill: ps:0\n  restart: ps:0", ":4: .*one verb"),
        ("- kill:\n  task: ps:0", ":4: .*indent it further"),
        ("- kill: {task: ps:0, raises: INTERNAL}", "belongs beside"),
        ("- remove: ps:0\n- kill: ps:0", ":4: .*unknown task 'ps:0'"),
        (
            "- op: {type: MatMul, inputs: [[[1.0, 2.0]], [[1.0, 2.0]]]}",
            ":3: .*Dimensions must be equal, but are 2 and 1",
        ),
        ("- variable: {name: v, value: [1, 2]}\n- assign: {name: v, value: 1}", ":4: .*does not fit a variable"),
        ("- tensor: {name: x, value: 1}\n- expect: {name: x}", "nothing is expected"),
        (
            "- function:\n    name: f\n    steps:\n    - op: {type: Neg, inputs: [y]}\n- call: {function: f}",
            r":6: steps\[0\].function.steps\[0\].op.inputs\[0\]: unknown name 'y'",
        ),
        ("- launch: absent.py", "cannot read the script"),
        ("\t- kill: ps:0", ":3: .*spaces, not tabs"),
        ("  kill: ps:0", "wanted a list of steps"),
    ],
)
def test_bad_scenario_is_refused_with_its_place(tmp_path, steps, message, monkeypatch):
    monkeypatch.setattr(Cluster, "start", lambda _: pytest.fail("started"))
    with pytest.raises(ConfigError, match=message):
        play(tmp_path, steps)


@pytest.mark.parametrize("command", ["run", "check", "up", "spec", "chaos"])
def test_bad_input_is_one_message_and_status_2(tmp_path, command):
    bad = write(tmp_path / "bad.yaml", "cluster:\n  jobs:\n    a: [2222]\n    b: [2222]")
    for path, message in ((bad, "bad.yaml:4: cluster.jobs.b[0]: duplicate address"), ("absent.yaml", "No such file")):
        done = cli(command, path, status=2)
        assert (done.stdout, len(done.stderr.splitlines())) == ("", 1)
        assert message in done.stderr


def test_pause_in_process_is_refused_before_start():
    assert "cannot be paused" in cli("run", "--in-process", CONFIGS / "faults.yaml", status=2).stderr


WORDS = [
    "x",
    "v",
    "f",
    "par",
    "ps:0",
    "worker",
    "client:0",
    "AddN",
    "Cast",
    "Fill",
    "Const",
    "If",
    "int8",
    "string",
    "resource",
]
WORDS += [
    "-1",
    "0",
    "2",
    "1.5",
    "1e999",
    "nan",
    "true",
    "99999999999999999999999",
    "",
    "\0",
    "é",
    "/",
    "value",
    "dtype",
    "T",
    "DstT",
]
PRELUDE = [
    {"tensor": {"name": "x", "value": [1, 2], "task": "ps:0"}},
    {"variable": {"name": "v", "value": 1.5, "task": "ps:0"}},
    {"function": {"name": "f", "inputs": ["x"], "outputs": ["x"]}},
    {"parallel": {"name": "par", "tasks": "worker", "inputs": [1, 2]}},
]
words = st.sampled_from(WORDS)
anything = st.recursive(
    words | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=2),
    max_leaves=5,
)


@pytest.mark.parametrize("verb", STEP_KINDS)
def test_any_step_is_accepted_or_refused_with_its_place(verb, tmp_path):
    fields = fields_of(STEP_KINDS[verb])
    usual = {
        "name": "x",
        "source": "v",
        "target": "ps:0",
        "task": "ps:0",
        "type": "AddN",
        "function": "f",
        "tasks": "worker",
    }
    values = {key: st.just(usual[key]) | anything if key in usual else anything for key in fields}
    required = {key: values.pop(key) for key, field in fields.items() if field.required}

    @settings(max_examples=25)
    @given(st.fixed_dictionaries(required, optional=values) | anything)
    def check(content):
        path.write_text(json.dumps({"cluster": {"jobs": {"worker": 2, "ps": 1}}, "steps": [*PRELUDE, {verb: content}]}))
        try:
            Scenario.load(str(path))
        except ConfigError as error:
            assert str(error).startswith(f"{path}:1: steps[4]")

    path = tmp_path / "s.json"
    check()
