"""Replicas of `fusewright serve`'s application behind one address, under Ray Serve.

    pip install ".[serve]" "ray[serve]"
    python examples/distributed/ray_serve.py HuggingFaceTB/SmolLM2-135M-Instruct --replicas 2

Each replica holds the whole model and a batch of its own. This starts a cluster on the loopback
address; on one that you already have, pass `replicas(...)` to `serve.run`.
"""

import argparse
import os
import secrets
import signal
import site
import tempfile
import threading
from pathlib import Path
from unittest import mock

if __name__ == "__main__":
    # Ray reads these as it is imported. Without the second it takes the machine's outer address.
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())

import ray
from ray import serve

import fusewright as fw
from fusewright.tools.server.app import application
from fusewright.tools.server.driver import BatchDriver
from fusewright.tools.server.settings import MAX_QUEUE, ServerSettings


@serve.deployment(graceful_shutdown_timeout_s=600)
@serve.ingress()
class Replica:
    def __init__(self, model, target, count, **options):
        if target == "cpu":  # Ray counts cores, but does not hand them out
            cores, place = sorted(os.sched_getaffinity(0)), serve.get_replica_context().rank
            os.sched_setaffinity(0, cores[place.local_rank :: count])
        self.settings = ServerSettings([model], os.environ.get("FUSEWRIGHT_API_KEY"))
        generator = fw.Generator(model, target, resident=True, **options)
        self.driver = BatchDriver(generator, self.settings.max_queue)

    def __serve_build_asgi_app__(self):
        return application(self.driver, self.settings)

    def check_health(self):
        """Ray replaces a replica whose engine has failed."""
        self.driver.check_health()


def replicas(model, count, target="cpu", max_sequences=16, **options):
    """On a GPU target, Ray gives each replica a card of its own."""
    return Replica.options(
        num_replicas=count,
        ray_actor_options={"num_cpus": 1, "num_gpus": int(target != "cpu")},
        max_ongoing_requests=max_sequences + MAX_QUEUE,  # Ray's default would starve the batch
    ).bind(model, target, count, max_sequences=max_sequences, **options)


def start_a_local_cluster(folder):
    """Even with its statistics off, Ray asks the clouds' metadata services where it runs, unless
    it finds a cluster's config at home. So its own processes get a home that has one."""
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    for_replicas = {"env_vars": {"HOME": str(Path.home())}}
    with mock.patch.dict(os.environ, HOME=folder, PYTHONUSERBASE=site.getuserbase()):
        ray.init("local", include_dashboard=False, runtime_env=for_replicas)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--target", default="cpu", choices=["cpu", "cuda", "hip"])
    parser.add_argument("--max-sequences", type=int, default=16)
    parser.add_argument("--context", type=int)
    parser.add_argument("--cache-bytes", type=int, help="of each replica")
    parser.add_argument("--weights")
    options = vars(parser.parse_args())
    port, count = options.pop("port"), options.pop("replicas")
    with tempfile.TemporaryDirectory() as folder:
        start_a_local_cluster(folder)
        has = ray.cluster_resources().get("CPU" if options["target"] == "cpu" else "GPU", 0)
        if not 0 < count <= has:  # Ray would wait for more to join
            parser.error(f"this machine has room for {has:.0f} replicas on that target")
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(replicas(count=count, **options))
        print(f"Serving {count} replicas at http://127.0.0.1:{port}/v1", flush=True)
        stopped = threading.Event()
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, lambda *_: stopped.set())
        stopped.wait()
        serve.shutdown()  # which lets running replies finish
        ray.shutdown()


if __name__ == "__main__":
    main()
