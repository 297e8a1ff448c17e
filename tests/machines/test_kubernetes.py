"""A real API server takes the manifests. No pod is run: each one's command runs on a lab host, with its environment."""

import contextlib
import json
import os
import re
import ssl
import subprocess
import urllib.error
import urllib.request

import pytest
from lab import HOSTS, OWNER, await_port, sh
from support import CONFIGS, background, cli, eventually, write

PATHS = {
    "NetworkPolicy": "apis/networking.k8s.io/v1/namespaces/default/networkpolicies",
    "Service": "api/v1/namespaces/default/services",
    "Job": "apis/batch/v1/namespaces/default/jobs",
}


@pytest.fixture(scope="module")
def api(lab, tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("kubernetes"), os.urandom(16).hex()
    write(folder / "tokens", f"{token},admin,admin,system:masters\n")
    sh("openssl", "genrsa", "-out", folder / "key", 2048)
    lab.daemon(None, "etcd", "--data-dir", folder / "etcd", "--unsafe-no-fsync")
    await_port("127.0.0.1", 2379)
    options = {
        "etcd-servers": "http://127.0.0.1:2379",
        "cert-dir": folder,
        "advertise-address": OWNER,
        "token-auth-file": folder / "tokens",
        "service-account-key-file": folder / "key",
        "service-account-signing-key-file": folder / "key",
        "service-account-issuer": "lab",
        "service-cluster-ip-range": "10.79.0.0/24",
    }
    lab.daemon(None, "kube-apiserver", *(f"--{name}={value}" for name, value in options.items()))
    await_port("127.0.0.1", 6443)
    trust = ssl.create_default_context(cafile=folder / "apiserver.crt")
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT

    def request(path, body=None):
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/yaml"}
        with urllib.request.urlopen(
            urllib.request.Request(f"https://{OWNER}:6443/{path}", body, headers), context=trust, timeout=30
        ) as answer:
            return json.load(answer)

    def is_ready():
        with contextlib.suppress(OSError):
            return request("api/v1/namespaces/default")

    assert eventually(is_ready, 60)
    return lambda text: request(
        PATHS[re.search(r"^kind: (\w+)", text, re.M)[1]] + "?fieldValidation=Strict", text.encode()
    )


def expand(text, env):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda match: env.get(match[1], match[0]) if match[1] else "$", text)


def pods_of(job):
    spec = job["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    for index in range(job["spec"]["completions"]):
        env = {}
        for variable in container["env"]:
            if "valueFrom" in variable:
                assert "job-completion-index" in variable["valueFrom"]["fieldRef"]["fieldPath"]
            env[variable["name"]] = str(index) if "valueFrom" in variable else expand(variable.get("value", ""), env)
        yield (
            f"{job['metadata']['name']}-{index}.{spec['subdomain']}",
            env,
            [expand(word, env) for word in container["command"]],
        )


def test_manifests_are_accepted_and_their_commands_form_a_cluster(lab, api, tmp_path):
    awkward = {"TEXT": "$(TFCLUSTER_TASK_INDEX) $$ \"'\n- x: y", "SHORT": "y", "NUMBER": "1e3"}
    config = {"cluster": {"jobs": {"chief": 1, "worker": {"tasks": 1, "env": awkward}, "ps": 1}}}
    command = ["--serve", "worker", "--serve", "ps", "--", "python", CONFIGS / "programs/parameter_server.py"]
    text = cli(
        "manifest", write(tmp_path / "c.json", json.dumps(config)), "--image", "tensorflow", "--name", "demo", *command
    ).stdout
    policy, service, *jobs = map(api, text.split("---\n"))
    for job in jobs:
        labels = job["spec"]["template"]["metadata"]["labels"].items()
        for selector in (service["spec"]["selector"], policy["spec"]["podSelector"]["matchLabels"]):
            assert selector and selector.items() <= labels
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": policy["spec"]["podSelector"]}]}]
    assert (service["spec"]["clusterIP"], service["metadata"]["name"]) == ("None", "demo")

    pods = dict(zip(HOSTS, (pod for job in jobs for pod in pods_of(job)), strict=True))
    assert awkward.items() <= pods["beta"][1].items()
    lab.set_names({host: [name] for host, (name, _, _) in pods.items()})
    with contextlib.ExitStack() as stack:
        chief, *_ = [
            stack.enter_context(background([*lab.on(host), *words], env=os.environ | env, stderr=subprocess.DEVNULL))
            for host, (_, env, words) in pods.items()
        ]
        assert '"ok": true' in chief.communicate(timeout=100)[0]


def test_gpus_and_several_tasks_are_accepted_and_a_bad_object_is_not(api, tmp_path):
    config = write(tmp_path / "c.yaml", "cluster: {jobs: {My_Workers: {tasks: 3, gpus: 2}}}")
    *_, text = cli("manifest", config, "--image", "tensorflow").stdout.split("---\n")
    with pytest.raises(urllib.error.HTTPError):
        api(text.replace("completionMode", "completionKind"))
    assert [json.loads(env["TF_CONFIG"])["task"]["index"] for _, env, _ in pods_of(api(text))] == [0, 1, 2]
    sparse = write(tmp_path / "sparse.yaml", "cluster: {jobs: {worker: {1: auto}}}")
    assert "gaps" in cli("manifest", sparse, "--image", "tensorflow", status=2).stderr
