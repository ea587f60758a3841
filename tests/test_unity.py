"""Both Unity protocols, against fake players. No Unity binary is involved."""

import ast
import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from conftest import (
    ROOT,
    SHORT_BASELINES_PATCH,
    TINY_SETTINGS,
    count_rows,
    get_replay_field,
    make_patched_cli,
    make_trained_trainer,
    posix_only,
    read_checkpoint_array,
    to_argv,
    wait_until,
)
from fake_unity_player import write_build
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from numpy.testing import assert_allclose, assert_array_equal

from maddpg_np import Config, MaddpgError, evaluate, load_config, resume, train, watch
from maddpg_np.defaults import UNITY_TENNIS_DEFAULTS
from maddpg_np.envs import open_env
from maddpg_np.envs.unity import player
from maddpg_np.envs.unity.launch import find_executable
from maddpg_np.envs.unity.messages import RESET_COMMAND, UnityMessage, UnityMessageProto
from tennis_sim import Courts

pytestmark = posix_only
both_protocols = pytest.mark.parametrize("protocol", ["api_v4", "api_v1"])
SHORT_SETTINGS = TINY_SETTINGS | {
    "steps": 120, "warmup_steps": 40, "random_steps": 40, "eval_episodes": 2, "final_episodes": 2,
}  # fmt: skip
TENNIS_POLICY = ROOT / "tests" / "data" / "format1" / "policy.npz"
FAULT_INDEX = 100  # The request into which a fake player injects its fault.


@pytest.fixture(autouse=True)
def assert_players_exit(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("maddpg_np.evaluation.baselines.BASELINE_STEP_BUDGET", 50)
    yield
    for file in tmp_path.rglob("*.launches"):
        for line in file.read_text().splitlines():
            assert not psutil.pid_exists(int(line.split()[0]))


def open_build(file, seed=0, show=False, num_envs=None):
    return open_env(Config(env=f"unity:{file}", seed=seed), num_envs, show)


def train_build(file, **settings):
    config = Config(**SHORT_SETTINGS | settings, env=f"unity:{file}")
    return train(config, file.parent / "run")


def read_message_descriptors(directory):
    """Return the messages of generated modules by name. Current protobuf cannot import them."""
    messages = []
    for file in directory.glob("*_pb2.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.keyword) and node.arg == "serialized_pb":
                serialized = node.value.args[0].value.encode("latin1")
                messages += FileDescriptorProto.FromString(serialized).message_type
    messages += [nested for message in messages for nested in message.nested_type]
    return {message.name: message for message in messages}


def describe_field(field):
    """An enum is described as int32, which has the same wire format."""
    if field.type == FieldDescriptorProto.TYPE_ENUM:
        return field.name, field.number, field.label, FieldDescriptorProto.TYPE_INT32, ""
    return field.name, field.number, field.label, field.type, field.type_name.rpartition(".")[2]


@pytest.mark.skipif(
    "UNITY_CLIENTS_DIRECTORY" not in os.environ,
    reason="UNITY_CLIENTS_DIRECTORY must hold mlagents-envs and unityagents; see docs/unity.md",
)
@pytest.mark.parametrize(
    ("message_class", "package"),
    [
        (UnityMessage, "communicator_objects"),
        (UnityMessageProto, "mlagents_envs/communicator_objects"),
    ],
)
def test_messages_match_ml_agents_descriptors(message_class, package):
    expected = read_message_descriptors(Path(os.environ["UNITY_CLIENTS_DIRECTORY"], package))
    ours = FileDescriptorProto.FromString(message_class.DESCRIPTOR.file.serialized_pb).message_type
    assert len(ours) >= 15
    for message in ours:
        expected_fields = set(map(describe_field, expected[message.name].field))
        assert set(map(describe_field, message.field)) <= expected_fields, message.name


RECORDED_ACTIONS = {"value": [{"vector_actions": [1, -0.5]}, {"vector_actions": [0, 0.25]}]}


@pytest.mark.parametrize(
    ("unity_input", "recording"),
    [
        ({"rl_initialization_input": {"seed": 7}}, "0a0308c8011a0412020807"),
        ({"rl_initialization_input": {"seed": 0}}, "0a0308c8011a021200"),
        (
            {"rl_input": {"command": RESET_COMMAND, "is_training": True}},
            "0a0308c8011a080a06120018012001",
        ),
        ({"rl_input": {"command": RESET_COMMAND}}, "0a0308c8011a060a0412002001"),
        (
            {"rl_input": {"agent_actions": [{"key": "TennisBrain", "value": RECORDED_ACTIONS}]}},
            "0a0308c8011a2b0a290a270a0b54656e6e6973427261696e12180a0a0a080000803f000000bf0a0a0a08"
            "000000000000803e",
        ),
    ],
)
def test_api_v4_inputs_match_unityagents_recordings(unity_input, recording):
    expected = UnityMessage.FromString(bytes.fromhex(recording))
    expected.DiscardUnknownFields()  # The empty environment_parameters.
    message = UnityMessage(header={"status": 200}, unity_input=unity_input)
    assert message.SerializeToString() == expected.SerializeToString()


def test_api_v4_outputs_decode_from_unityagents_recordings():
    def decode(recording):
        return UnityMessage.FromString(bytes.fromhex(recording))

    def get_agent_values(rl_output):
        [entry] = rl_output.agentInfos
        assert entry.key == "TennisBrain"
        return [
            (a.id, *a.stacked_vector_observation, round(a.reward, 6), a.done, a.max_step_reached)
            for a in entry.value.value
        ]

    academy = decode(
        "0a0308c801123312310a0741636164656d7912054150492d342a1d0808100318022a002a003001380142"
        "0b54656e6e6973427261696e48023200"
    ).unity_output.rl_initialization_output
    [brain] = academy.brain_parameters
    assert (academy.version, brain.brain_name, brain.brain_type) == ("API-4", "TennisBrain", 2)
    assert (brain.vector_observation_size, brain.num_stacked_vector_observations) == (8, 3)
    assert (brain.vector_action_size, brain.vector_action_space_type) == (2, 1)
    terminated = decode(
        "0a0308c80112420a40123e0a0b54656e6e6973427261696e122f0a140a080000e0c00000c0bf3d0ad723"
        "bc400150f04b0a170a080000d0c00000c0bf400150f6f7ffffffffffffff01"
    ).unity_output.rl_output
    assert get_agent_values(terminated) == [
        (9712, -7, -1.5, -0.01, True, False),
        (-1034, -6.5, -1.5, 0, True, False),
    ]
    truncated = decode(
        "0a0308c80112360a34080112300a0b54656e6e6973427261696e12210a1f0a080000e0c00000c0bf2208"
        "00000000000000003dcdcccc3d400148015001"
    ).unity_output.rl_output
    assert get_agent_values(truncated) == [(1, -7, -1.5, 0.1, True, True)]
    assert truncated.global_done
    assert decode("0a0308c801").header.status == 200
    assert decode(player.SHUTDOWN_MESSAGE.hex()).header.status == 400


@pytest.mark.parametrize(
    ("protocol", "options"),
    [
        ("api_v4", {"simulator": True}),
        ("api_v1", {}),
        (
            "api_v1",
            {"decision_period": 3, "action_spec": "deprecated continuous", "version": "1.0.0"},
        ),
        ("api_v1", {"decision_period": 2, "teams": (0, 0)}),
    ],
)
def test_steps_through_player_match_simulator(tmp_path, monkeypatch, protocol, options):
    monkeypatch.setattr("maddpg_np.envs.unity.api_v1.DISCOVERY_STEPS", 3)
    simulator = Courts([7])
    rng = np.random.default_rng(0)
    episode_count = 0
    if protocol == "api_v1":
        options = options | {"scene": "Tennis"}
        simulator.reset()
        for _ in range(2):  # The no-op steps of the discovery.
            simulator.step(np.zeros((1, 2, 2)))
    with open_build(write_build(tmp_path, protocol, **options), seed=7) as env:
        assert_array_equal(env.reset(0).reshape(1, 2, -1)[..., :24], simulator.reset())
        for _ in range(150):
            actions = rng.uniform(-1, 1, (1, 2, env.agents[0].action_size)).astype(np.float32)
            step = env.step(actions.reshape(1, -1))
            next_obs, reward, terminated, _ = simulator.step(actions[..., :2])
            assert_allclose(step.reward, reward, atol=1e-7)
            assert_array_equal(step.terminated, terminated)
            if protocol == "api_v1":
                assert_array_equal(step.next_obs.reshape(1, 2, -1)[..., :24], next_obs)
            obs = simulator.reset(terminated[:, 0])
            assert_array_equal(step.obs.reshape(1, 2, -1)[..., :24], obs)
            episode_count += step.done[0]
    assert episode_count > 4


def test_api_v4_does_not_bootstrap_from_next_episode(tmp_path):
    file = write_build(tmp_path, "api_v4", simulator=True, max_steps=10)
    replay = make_trained_trainer(200, env=f"unity:{file}", n_step=3, warmup_steps=999).replay
    discount = np.array(get_replay_field(replay, "discount"))[:, 0]
    next_obs = np.array(get_replay_field(replay, "next_obs"))
    is_initial_obs = ~next_obs[:, :16].any(axis=1)
    assert is_initial_obs.any()
    assert not discount[is_initial_obs].any() and discount[~is_initial_obs].all()
    assert len(replay) <= 200 - 5  # Truncated steps are not stored.


def test_api_v1_reports_final_observation_on_truncation(tmp_path):
    file = write_build(tmp_path, "api_v1", scene="Tennis", max_steps=3, decision_period=2)
    with open_build(file) as env:
        env.reset(0)
        _, previous, last = (env.step(np.zeros((1, 6), np.float32)) for _ in range(3))
    assert last.truncated.all() and last.next_obs_valid.all() and not last.terminated.any()
    assert_array_equal(last.next_obs[0, :16], previous.obs[0, 8:24])


def test_course_build_trains_as_tennis_with_single_env_defaults(tmp_path, monkeypatch):
    env = f"unity:{write_build(tmp_path, 'api_v4', simulator=True)}"
    settings = {name: value for name, value in SHORT_SETTINGS.items() if name != "update_every"}
    unity = train(Config(**settings, env=env), tmp_path / "unity")
    monkeypatch.setattr("maddpg_np.envs.tennis.TennisEnv.default_overrides", UNITY_TENNIS_DEFAULTS)
    simulator = train(Config(**settings, courts=1), tmp_path / "simulator")
    assert load_config(unity) == replace(load_config(simulator), env=env)
    assert load_config(unity).max_steps == 200_000
    assert unity.summary["updates"] and "rally_score" in unity.episodes


def test_evaluate_runs_simulator_policy_without_graphics_or_proxies(
    tmp_path, monkeypatch, render_figures
):
    file = write_build(tmp_path, "api_v4")
    monkeypatch.setenv("grpc_proxy", "http://127.0.0.1:9")
    assert evaluate(TENNIS_POLICY, 5, env=f"unity:{file}", out=tmp_path / "out")["length"] == 14
    launches = Path(f"{file}.launches").read_text()
    assert "-nographics -batchmode" in launches and "proxy" not in launches
    assert count_rows(tmp_path / "out" / "episodes.csv") == 5
    assert (tmp_path / "out" / "curve.png").exists()


@pytest.mark.parametrize(
    ("protocol", "training_speed", "watch_speed"),
    [("api_v4", "100", "1"), ("api_v1", "20.0 60 -1", "1.0 None None")],
)
def test_only_watch_runs_in_real_time(tmp_path, protocol, training_speed, watch_speed):
    file = write_build(tmp_path, protocol)
    run_directory = train_build(file).folder
    assert Path(f"{file}.speed").read_text() == training_speed
    assert watch(run_directory, seconds=0.2) is None
    assert Path(f"{file}.speed").read_text() == watch_speed
    assert "-nographics" not in Path(f"{file}.launches").read_text().splitlines()[-1]


@both_protocols
def test_concurrent_players_use_separate_loopback_ports(tmp_path, protocol):
    file = write_build(tmp_path, protocol)
    with open_build(file, seed=1) as first, open_build(file, seed=2) as second:
        assert (first.reset(0) != second.reset(0)).any()
        assert first.player.port != second.player.port
        addresses = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        for env in (first, second):
            hosts = {a.ip.removeprefix("::ffff:") for a in addresses if a.port == env.player.port}
            assert hosts == {"127.0.0.1"}


def make_timeout_patch(timeout_seconds):
    """Return code that shortens the timeout only for the first player's request FAULT_INDEX."""
    return f"""
from maddpg_np.envs.unity import player
receive_request = player.Player.receive_request
request_counts = {{}}
def receive_with_short_timeout(self):
    is_fault = next(iter(request_counts.items()), None) == (self, {FAULT_INDEX})
    request_counts[self] = request_counts.get(self, 0) + 1
    player.TIMEOUT_SECONDS = {timeout_seconds} if is_fault else 60
    return receive_request(self)
player.Player.receive_request = receive_with_short_timeout
"""


@both_protocols
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("crash", "terminated by signal 9"),
        ("hang", "did not respond for 0.2 s"),
        ("shutdown", "was closed"),
        ("nan", "NaN"),
    ],
)
def test_player_failure_leaves_resumable_checkpoint(tmp_path, monkeypatch, protocol, fault, cause):
    file = write_build(tmp_path, protocol, fault=fault, fault_at=FAULT_INDEX)
    if fault == "hang":  # Setting the current values makes monkeypatch restore them.
        monkeypatch.setattr(player, "TIMEOUT_SECONDS", player.TIMEOUT_SECONDS)
        monkeypatch.setattr(player.Player, "receive_request", player.Player.receive_request)
        exec(make_timeout_patch(0.2), {})
    with pytest.raises(MaddpgError, match=rf"at step [789]\d: .*{cause}"):
        train_build(file)
    saved_actions = read_checkpoint_array(tmp_path / "run", "replay.action")
    result = resume(tmp_path / "run")
    actions = read_checkpoint_array(tmp_path / "run", "replay.action")
    assert_array_equal(actions[: len(saved_actions)], saved_actions)
    assert len(saved_actions) >= 70 and result.summary["steps"] == 120


def start_hanging_run(tmp_path, start, setup_code=""):
    file = write_build(tmp_path, "api_v4", fault="hang", fault_at=FAULT_INDEX)
    argv = to_argv(**SHORT_SETTINGS, env=f"unity:{file}", out=tmp_path / "run")
    process = start(*argv, program=make_patched_cli(SHORT_BASELINES_PATCH + setup_code))
    wait_until(Path(f"{file}.hanging").exists)
    return process, Path(f"{file}.hanging")


def test_sigint_saves_checkpoint_and_kills_hung_player(tmp_path, start):
    process, _ = start_hanging_run(tmp_path, start)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(20) == 130
    # The 100 requests were 2 for the handshake, 7 resets and 91 steps.
    assert len(read_checkpoint_array(tmp_path / "run", "replay.action")) == 91


def test_process_suspension_does_not_trigger_timeout(tmp_path, start):
    process, hanging_file = start_hanging_run(tmp_path, start, make_timeout_patch(1.5))
    process.send_signal(signal.SIGSTOP)
    time.sleep(1.6)
    process.send_signal(signal.SIGCONT)
    time.sleep(0.2)
    hanging_file.unlink()
    assert process.wait(60) == 0, process.stderr.read()


@pytest.mark.parametrize(
    ("protocol", "options", "cause"),
    [
        (
            "api_v4",
            {"fault": "exit"},
            "status 3; is Tennis_Data beside it.*player.log ends: There is.*output.log ends: A li",
        ),
        ("api_v4", {"version": "API-5", "fault": "ignore shutdown"}, "'API-5', not API-4.*Udacity"),
        ("api_v1", {"version": "0.15.0"}, "'0.15.0', not 1.x"),
        ("api_v4", {"brain_type": 0}, "0 external brains"),
        ("api_v4", {"frame_size": 11}, "33 observations.*Tennis has 24"),
        ("api_v4", {"fault": "swap ids", "fault_at": 5}, "agent ids changed"),
        ("api_v1", {"scene": "Camera"}, "Ball.* has camera observations"),
        ("api_v1", {"action_spec": "hybrid"}, "Pair.* has 3 continuous and 1 discrete"),
        ("api_v1", {"scene": ["Ball", "Team"]}, r"behaviors differ: Ball and Team \+ Team"),
        (
            "api_v1",
            {"scene": "Ball", "area_count": 4, "decision_period": 2, "staggered": True},
            "at different times.*Decision Period",
        ),
    ],
)
def test_unsupported_build_error_names_cause(tmp_path, protocol, options, cause):
    with pytest.raises(MaddpgError, match=cause):
        train_build(write_build(tmp_path, protocol, **options))


@pytest.mark.parametrize(
    ("platform", "show", "hint"),
    [
        ("linux", False, "firewall.*NoVis"),
        ("linux", True, "no display"),
        ("darwin", False, "xattr -dr"),
    ],
)
def test_connection_timeout_error_names_port_log_and_hint(
    tmp_path, monkeypatch, platform, show, hint
):
    monkeypatch.setattr(player, "TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(player, "sys", type("FakeSys", (), {"platform": platform}))
    monkeypatch.delenv("DISPLAY", raising=False)
    file = write_build(tmp_path, "api_v4", fault="no connection")
    with pytest.raises(MaddpgError, match=rf"port \d+ in 0.1 s; .*{hint}.*player\.log"):
        open_build(file, show=show).__enter__()


@pytest.mark.parametrize(
    ("name", "content", "mode", "cause"),
    [
        ("Other.txt", b"", 0o644, r"no Unity build found; tried .*Tennis\.x86_64"),
        ("Tennis.zip", b"", 0o644, "still zipped"),
        ("Tennis.x86_64", b"", 0o644, r"chmod \+x .*Tennis\.x86_64"),
        ("Tennis.x86_64", b"\x7fELF for another processor", 0o755, "Exec format error.*x86 only"),
        ("Tennis.x86", b"#!/no/such/loader\n", 0o755, "32-bit"),
        ("Tennis.exe", b"MZ", 0o755, "the Windows build"),
    ],
)
def test_launch_error_names_remedy(tmp_path, name, content, mode, cause):
    (tmp_path / name).write_bytes(content)
    (tmp_path / name).chmod(mode)
    with pytest.raises(MaddpgError, match=cause):
        open_build(tmp_path / "Tennis").__enter__()


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("L/Tennis.x86_64", ["L/Tennis.x86_64", "L/Tennis.x86"]),
        ("L/Tennis", ["L/Tennis.x86_64", "L/Tennis.x86"]),
        ("L", ["L/Tennis.x86_64", "L/Tennis.x86"]),
        ("W", ["W/W/Zennis.exe", "W/W/UnityCrashHandler64.exe"]),
        ("Tennis.app", ["Tennis.app/Contents/MacOS/Other", "Tennis.app/Contents/MacOS/.DS_Store"]),
        ("Tennis", ["Tennis.app/Contents/MacOS/Tennis"]),
    ],
)
def test_find_executable_accepts_file_stem_or_directory(tmp_path, path, names):
    files = [write_build(tmp_path, "api_v4", name) for name in names]
    assert find_executable(tmp_path / path) == files[0]


def test_course_build_rejects_several_envs(tmp_path):
    with pytest.raises(MaddpgError, match="--courts must be 1"):
        train_build(write_build(tmp_path, "api_v4"), courts=8)
