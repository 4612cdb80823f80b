"""One process of a job with four devices in all: `process.py FOLDER [ADDRESS RANK]`."""

import json
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from tests import streams

folder, *job = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2 if job else 4)
if job:
    jax.distributed.initialize(
        job[0],
        2,
        int(job[1]),
        coordinator_bind_address=job[0],
        cluster_detection_method="deactivate",
    )
rank, local = jax.process_index(), jax.local_device_count()
mesh = jax.make_mesh((4,), ("d",))
values, common = streams.stream(0)
episodes = jm.Episodes(streams.WIDTH, autoreset="same_step")
transitions = values["sum"].value["m"], values["sum"].mask
small = jm.Metrics(
    {"episode": episodes.metrics(jm.Window(3)), "updates": jm.Replicated(jm.Counter())}
)


def placed(tree, *spec):
    sharding = NamedSharding(mesh, P(*spec))
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
        jax.device_get(tree),
    )


def mine(tree):
    return jax.tree.map(lambda x: x[rank * local : (rank + 1) * local], jax.device_get(tree))


def play(metrics, episodes, transitions):
    _, finished = episodes.rollout(*transitions)
    return metrics.extend({"episode": finished}).update({"updates": 1})


seen = []
writers = [jm.writers.Jsonl(Path(folder, f"process_{rank}"))]
with jm.Reporter(writers, callbacks=[seen.append]) as reporter:
    feed = jax.shard_map(
        streams.extend, mesh=mesh, in_specs=(P("d"), P(None, "d"), P()), out_specs=P("d")
    )
    parts = placed(jax.jit(lambda: jm.Metrics(streams.DECLARED).split(4))(), "d")
    parts = jax.jit(feed)(parts, placed(values, None, "d"), common)
    reporter.report(parts, 1, axes="device", prefix="shard_map")

    per_device = jax.tree.map(lambda x: x.reshape(4, -1), episodes), streams.cut(transitions, 4)
    parts = jax.pmap(play)(*mine((small.split(4), *per_device)))
    parts = reporter.report(parts, "updates", axes="device", prefix="pmap")
    jm.save(Path(folder, "saved"), parts)
    restored = jm.summarize(jm.load(Path(folder, "saved"), small).combine())

    whole = jax.jit(play)(placed(small), placed(episodes, "d"), placed(transitions, None, "d"))
    reporter.report(whole, "updates", prefix="jit")

    def live(part):
        return reporter.stream(part, "updates", axis_name="d", prefix="stream")

    reporter.flush()
    jax.pmap(live, "d")(parts)
    reporter.flush()
    reporter.report(small, 2, prefix="local")


def written_or_refused(devices, how):
    """The results that this process writes for values on a mesh, or else its error."""
    memory, mesh = jm.writers.Memory(), jax.sharding.Mesh(devices, ("d",))

    def stream(x, **options):
        reporter.stream(jm.Metrics().log("x", x), 1, **options)
        return x

    def by_device(x):
        return stream(x, axis_name="d")

    program = {
        "jit": stream,
        "shard_map": jax.shard_map(by_device, mesh=mesh, in_specs=P("d"), out_specs=P("d")),
        "report": lambda x: jm.Metrics().log("x", x),
    }[how]
    is_mine = any(device.process_index == rank for device in devices)
    sharding = NamedSharding(mesh, P("d"))
    try:
        with warnings.catch_warnings(action="ignore"), jm.Reporter([memory]) as reporter:
            if is_mine:
                x = jax.make_array_from_callback((4,), sharding, np.arange(4.0).__getitem__)
                result = jax.block_until_ready(jax.jit(program)(x))
            if how == "report":
                reporter.report(result, 1)
    except (RuntimeError, ValueError) as error:
        return str(error)
    return [record.results["x"] for record in memory.records]


meshes = {}
if job:
    everyone = jax.devices()
    for order in ([0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1], [2, 3], [2, 0]):
        for how in ["jit", "shard_map"] + ["report"] * (len(order) == 4):
            meshes[f"{how} {order}"] = written_or_refused([everyone[n] for n in order], how)
    try:
        with jm.Reporter([]) as reporter:
            reporter.report(jm.Metrics().log("x", float(rank)), 1)
    except ValueError as error:
        meshes["differs"] = str(error)

outcome = {
    "callbacks": len(seen),
    "meshes": meshes,
    "returns": [restored["episode"]["return"], jm.summarize(whole)["episode"]["return"]],
}
Path(folder, f"outcome_{rank}.json").write_text(json.dumps(outcome))
