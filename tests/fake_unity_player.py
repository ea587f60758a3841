"""Fake Unity players: gRPC clients that run small games in their own process.

write_build() creates an executable that is launched like a real build.
"""

import os
import runpy
import signal
import struct
import sys
import time
from pathlib import Path

import grpc
import numpy as np

ROOT = Path(__file__).resolve().parent.parent
# Importing the maddpg_np package would triple the start-up time of each player.
MESSAGES = runpy.run_path(str(ROOT / "maddpg_np" / "envs" / "unity" / "messages.py"))
RESET_COMMAND = 1
ACTION_SPECS = {
    "continuous": {"action_spec": {"num_continuous_actions": 3}},
    "discrete": {"action_spec": {"discrete_branch_sizes": [2, 3]}},
    "hybrid": {"action_spec": {"num_continuous_actions": 3, "discrete_branch_sizes": [2]}},
    "deprecated continuous": {
        "vector_action_size_deprecated": [3],
        "vector_action_space_type_deprecated": 1,
    },
    "deprecated discrete": {"vector_action_size_deprecated": [2, 3]},
}
STATS_MESSAGE = bytes.fromhex("b7f7d8a1c8cef950b78bd3e165a78520") + struct.pack("<ii", 4, 0)


def write_build(directory, protocol, name="Tennis.x86_64", **options):
    """Write an executable that calls run_api_v4() or run_api_v1() with `options`."""
    file = Path(directory) / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(
        f"#!{sys.executable}\n"
        "import os, sys\n"
        "os.environ['OPENBLAS_NUM_THREADS'] = '1'\n"
        f"sys.path[:0] = {[str(ROOT), str(ROOT / 'tests')]!r}\n"
        "import fake_unity_player\n"
        f"fake_unity_player.run_{protocol}(**{options!r})\n"
    )
    file.chmod(0o755)
    return file


def get_record_path(suffix):
    """Return the path of a file beside the executable, through which tests observe the player."""
    return Path(f"{sys.argv[0]}.{suffix}")


def get_flag_value(flag):
    return sys.argv[sys.argv.index(flag) + 1]


class Communicator:
    """The connection to Python. It injects `fault` into request number `fault_at` (from 0)."""

    def __init__(self, port_flag, service, message_name, fault, fault_at):
        with get_record_path("launches").open("a") as file:
            proxy_variables = [name for name in os.environ if name.lower().endswith("_proxy")]
            print(os.getpid(), *sys.argv[1:], *proxy_variables, file=file)
        Path("unity-environment.log").write_text("The working directory must be writable.")
        if fault == "exit":
            Path(get_flag_value("-logFile")).write_text("There is no data folder\n")
            print("A line on stderr", file=sys.stderr)
            sys.exit(3)
        if fault == "no connection":
            time.sleep(100)
        # Only the first player, which is the training one, injects faults into its requests.
        is_first_player = get_record_path("launches").read_text().split()[0] == str(os.getpid())
        self.fault = fault if is_first_player else None
        self.fault_at = fault_at
        self.request_count = 0
        self.message_class = MESSAGES[message_name]
        self.channel = grpc.insecure_channel(f"127.0.0.1:{get_flag_value(port_flag)}")
        self.method = self.channel.unary_unary(
            f"/communicator_objects.{service}/Exchange",
            self.message_class.SerializeToString,
            self.message_class.FromString,
        )

    def exchange(self, **unity_output):
        request = self.message_class(header={"status": 200}, unity_output=unity_output or None)
        if self.request_count == self.fault_at:
            self.inject_fault(request)
        self.request_count += 1
        reply = self.method(request)
        if reply.header.status != 200:
            if self.fault == "ignore shutdown":
                time.sleep(100)
            os._exit(0)
        return reply.unity_input

    def inject_fault(self, request):
        infos = request.unity_output.rl_output.agentInfos[0].value.value
        if self.fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        elif self.fault == "hang":  # Until the test deletes the file.
            get_record_path("hanging").touch()
            while get_record_path("hanging").exists():
                time.sleep(0.02)
        elif self.fault == "shutdown":
            request.header.status = 400
        elif self.fault == "swap ids":
            infos[0].id, infos[1].id = infos[1].id, infos[0].id
        elif self.fault == "nan" and hasattr(infos[0], "observations"):
            infos[0].observations[0].float_data.data[0] = np.nan
        elif self.fault == "nan":
            infos[0].stacked_vector_observation[3] = np.nan


class SimulatedTennis:
    """One court of tennis_sim. `max_steps` shortens the time limit."""

    def __init__(self, seed, max_steps=None):
        from tennis_sim import Courts

        self.courts = Courts([seed])
        self.max_steps = max_steps

    def reset(self):
        self.courts.reset()
        if self.max_steps:
            self.courts.state["ticks"] = 5005 - 5 * self.max_steps

    def step(self, actions):
        """Return the last observations, the rewards, terminated and truncated."""
        [obs], [rewards], [terminated], [truncated] = self.courts.step([actions])
        return obs, rewards.tolist(), bool(terminated[0]), bool(truncated[0])

    def observe(self):
        """After an episode ends, this is the first observation of the next one."""
        return self.courts.observe()[0]


class RandomTennis:
    """Random observations and 14-step episodes. It starts faster, because it needs no Numba."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.reset()

    def reset(self):
        self.step_count = 0

    def step(self, actions):
        self.step_count += 1
        return self.observe(), [0.0, 0.01], self.step_count % 14 == 0, False

    def observe(self):
        return self.rng.normal(size=(2, 24))


def run_api_v4(
    simulator=False, version="API-4", frame_size=8, brain_type=2, fault=None, fault_at=None, **game
):
    """The course's build. `game` holds the options of SimulatedTennis."""
    communicator = Communicator("--port", "UnityToExternal", "UnityMessage", fault, fault_at)
    brain = {
        "brain_name": "TennisBrain",
        "brain_type": brain_type,
        "vector_observation_size": frame_size,
        "num_stacked_vector_observations": 3,
        "vector_action_size": 2,
        "vector_action_space_type": 1,
    }
    academy = {"version": version, "brain_parameters": [brain]}
    reply = communicator.exchange(rl_initialization_output=academy)
    assert reply.HasField("rl_initialization_input")
    seed = reply.rl_initialization_input.seed
    tennis = SimulatedTennis(seed, **game) if simulator else RandomTennis(seed)
    rl_input = communicator.exchange().rl_input
    assert rl_input.command == RESET_COMMAND
    is_training = None
    while True:
        rewards, terminated, truncated = [0, 0], False, False
        if rl_input.command == RESET_COMMAND:
            tennis.reset()
            if is_training != rl_input.is_training:
                is_training = rl_input.is_training
                get_record_path("speed").write_text("100" if is_training else "1")
        else:
            [entry] = rl_input.agent_actions
            actions = [list(action.vector_actions) for action in entry.value.value]
            assert entry.key == "TennisBrain" and np.abs(actions).max() <= 1
            _, rewards, terminated, truncated = tennis.step(actions)
            if not is_training:
                time.sleep(0.1)
        flags = {"done": terminated or truncated, "max_step_reached": truncated}
        agents = zip((9712, -1034), tennis.observe().tolist(), rewards, strict=True)
        infos = [
            {"id": agent_id, "stacked_vector_observation": obs, "reward": reward, **flags}
            for agent_id, obs, reward in agents
        ]
        rl_output = {"agentInfos": [{"key": "TennisBrain", "value": {"value": infos}}]}
        rl_input = communicator.exchange(rl_output=rl_output).rl_input


class Agent:
    """As Agent.cs: rewards accumulate until they are sent, and enabling assigns a new id."""

    def __init__(self, academy, behavior, observe):
        self.academy = academy
        self.behavior = behavior
        self.observe = observe
        self.group = None
        self.action = None
        self.action_mask = []
        self.decision_step = 0
        self.enable()

    def enable(self):
        self.id = self.academy.next_agent_id
        self.academy.next_agent_id += 1
        self.academy.agents.append(self)
        self.done = False
        self.reward = self.group_reward = 0

    def disable(self):
        self.end_episode()
        self.academy.agents.remove(self)
        if self.group:
            self.group.unregister(self)

    def send_info(self, done=False, max_step_reached=False):
        info = {
            "id": self.id,
            "observations": [
                {"shape": obs.shape, "float_data": {"data": obs.ravel().tolist()}}
                for obs in self.observe()
            ],
            "reward": self.reward,
            "group_id": self.group.id if self.group else 0,
            "group_reward": self.group_reward,
            "action_mask": self.action_mask,
            "done": done,
            "max_step_reached": max_step_reached,
        }
        self.academy.pending_infos.append((self, self.behavior, info))
        self.reward = self.group_reward = 0
        self.done = done

    def end_episode(self, interrupted=False):
        """This does not affect other agents, and an agent that is already done sends nothing."""
        if not self.done:
            self.send_info(done=True, max_step_reached=interrupted)

    def set_model(self, behavior):
        """The episode ends under the old behavior, and the agent keeps its id."""
        if behavior != self.behavior:
            self.end_episode()
            self.behavior = behavior


class Group:
    """As SimpleMultiAgentGroup.cs: a disabled agent is unregistered, so it receives nothing."""

    def __init__(self, academy):
        self.id = academy.next_group_id
        academy.next_group_id += 1
        self.agents = []

    def register(self, agent):
        if agent not in self.agents:
            self.agents.append(agent)
            agent.group = self

    def unregister(self, agent):
        self.agents.remove(agent)
        agent.group = None

    def add_reward(self, reward):
        for agent in self.agents:
            agent.group_reward += reward


class Academy:
    """As Academy.cs and RpcCommunicator.cs. In each tick, agents request decisions, all pending
    infos are sent in one message, and the areas advance."""

    def __init__(self, communicator, seed, decision_period, action_spec, stats_count):
        self.communicator = communicator
        self.seed = seed
        self.rng = np.random.default_rng(seed)
        self.decision_period = decision_period
        self.action_spec = action_spec
        self.stats_count = stats_count
        self.agents = []
        self.pending_infos = []
        self.sent_behaviors = set()
        self.next_agent_id = 0
        self.next_group_id = 1
        self.tick_count = 0

    def tick(self, areas):
        for agent in self.agents:
            if self.tick_count % self.decision_period == agent.decision_step:
                agent.send_info()
        self.tick_count += 1
        if self.pending_infos and self.exchange().command == RESET_COMMAND:
            self.tick_count = 0
            for area in areas:
                area.on_reset_command()
        elif self.tick_count % self.decision_period == 0:
            for area in areas:
                area.step()

    def exchange(self):
        infos, requesting_agents = {}, {}
        for agent, behavior, info in self.pending_infos:
            infos.setdefault(behavior, []).append(info)
            if not info["done"]:
                requesting_agents.setdefault(behavior, []).append(agent)
        self.pending_infos = []
        new_behaviors = sorted(set(infos) - self.sent_behaviors)
        self.sent_behaviors.update(new_behaviors)
        rl_input = self.communicator.exchange(
            rl_output={
                "agentInfos": [{"key": k, "value": {"value": v}} for k, v in infos.items()],
                "side_channel": STATS_MESSAGE * self.stats_count,
            },
            rl_initialization_output={
                "brain_parameters": [{"brain_name": b, **self.action_spec} for b in new_behaviors]
            },
        ).rl_input
        assert rl_input.command or {e.key for e in rl_input.agent_actions} == set(requesting_agents)
        for entry in rl_input.agent_actions:
            for agent, action in zip(requesting_agents[entry.key], entry.value.value, strict=True):
                agent.action = list(action.vector_actions_deprecated)
                assert agent.action == [*action.continuous_actions, *action.discrete_actions]
        return rl_input


class Area:
    """A training area. RESET calls only each agent's OnEpisodeBegin, so it restarts areas whose
    agents reset them, and not areas with a controller, as in the examples that use groups."""

    has_controller = False

    def on_reset_command(self):
        if not self.has_controller:
            self.reset()


class Ball(Area):
    """Like 3DBall: one agent keeps a drifting ball on its platform, for a reward of 0.1 per step.
    Pushing against the ball's position returns 5, and the no-op policy less than 2."""

    def __init__(self, academy, staggered=False):
        self.rng = academy.rng
        self.agent = Agent(academy, "Ball?team=0", lambda: [np.array([self.position])])
        self.agent.decision_step = self.agent.id % 2 if staggered else 0
        self.reset()

    def reset(self):
        self.position = self.rng.uniform(-0.3, 0.3)
        self.step_count = 0

    def step(self):
        if not self.agent.action:
            return
        self.position += 0.15 * self.position + 0.2 * self.agent.action[0]
        self.position += self.rng.normal(0, 0.02)
        self.step_count += 1
        has_fallen = abs(self.position) > 1
        self.agent.reward += -1 if has_fallen else 0.1
        if has_fallen or self.step_count == 50:
            self.agent.end_episode(interrupted=not has_fallen)
            self.reset()


class GoalArea(Area):
    """Each agent observes a random goal and its own number. Episodes last 5 to 15 steps, unless
    `length` is given. With `grouped`, the agents of each team form a group."""

    def __init__(self, academy, behaviors, grouped=False, length=None):
        self.academy = academy
        self.rng = academy.rng
        self.fixed_length = length
        self.has_controller = grouped
        self.agents = [
            Agent(academy, behavior, lambda i=i: [np.array([self.goal]), np.array([i + 1.0])])
            for i, behavior in enumerate(behaviors)
        ]
        teams = sorted({behavior[-1] for behavior in behaviors})
        self.groups = {team: Group(academy) for team in teams if grouped}
        self.reset()

    def reset(self):
        self.goal = self.rng.uniform(-0.5, 0.5)
        self.length = self.fixed_length or self.rng.integers(5, 16)
        self.step_count = 0
        for agent in self.agents:
            if agent not in self.academy.agents:
                agent.enable()
            if self.groups:
                self.groups[agent.behavior[-1]].register(agent)

    def step(self):
        self.step_count += 1
        self.add_rewards()
        self.goal = self.rng.uniform(-0.5, 0.5)
        if self.step_count == self.length:
            self.end_episode(interrupted=True)

    def add_rewards(self):
        for group in self.groups.values():
            group.add_reward(1)

    def end_episode(self, interrupted):
        for agent in self.agents:
            agent.end_episode(interrupted)
        self.reset()


class Pair(GoalArea):
    """Two teams of one agent, without groups. Team 0 must match the goal, team 1 its negative."""

    def __init__(self, academy):
        super().__init__(academy, ["Pair?team=0", "Pair?team=1"])

    def add_rewards(self):
        for agent, sign in zip(self.agents, (1, -1), strict=True):
            agent.reward += 1 - abs(agent.action[0] - sign * self.goal)


class Team(GoalArea):
    """A group of three with only a group reward. Each agent must match the goal plus an offset."""

    def __init__(self, academy):
        super().__init__(academy, ["Team?team=0"] * 3, grouped=True)

    def add_rewards(self):
        errors = [abs(a.action[0] - self.goal - 0.4 * (i - 1)) for i, a in enumerate(self.agents)]
        self.groups["0"].add_reward(1 - sum(errors) / 3)


class Discrete(GoalArea):
    """Two branches: choose the goal's sign, and the highest of three levels that is not masked."""

    def __init__(self, academy):
        super().__init__(academy, ["Discrete?team=0"])

    def add_rewards(self):
        [agent] = self.agents
        sign, level = map(int, agent.action)
        assert not (agent.action_mask and agent.action_mask[2 + level])
        best_level = 1 if agent.action_mask and agent.action_mask[4] else 2
        agent.reward += ((sign == (self.goal > 0)) + (level == best_level)) / 2
        step = self.step_count
        agent.action_mask = [False, False, step % 3 == 0, False, step % 2 == 0]


class Scripted(GoalArea):
    """Episodes of 6 steps. After the second step, the method `event` is called on one agent.
    With `reload`, each episode has a new group and new agent ids."""

    def __init__(self, academy, event, agent_index=0, agent_count=3, grouped=True, reload=False):
        super().__init__(academy, ["Scripted?team=0"] * agent_count, grouped, length=6)
        self.event = getattr(self.agents[agent_index], event)
        self.reload = reload

    def add_rewards(self):
        super().add_rewards()
        if self.step_count == 2:
            self.event()

    def end_episode(self, interrupted):
        if self.reload:
            for agent in list(self.groups["0"].agents):
                agent.end_episode(interrupted)
                agent.disable()
            self.groups["0"] = Group(self.academy)
        super().end_episode(interrupted)


class Soccer(GoalArea):
    """As SoccerEnvController.cs: one group per team. The scoring team receives 1 - t / T, and the
    other team -1. A team can score when the actions of all its agents exceed 0.3."""

    def __init__(self, academy, behaviors=("SoccerTwos?team=0", "SoccerTwos?team=1") * 2):
        super().__init__(academy, behaviors, grouped=True, length=12)

    def add_rewards(self):
        groups = self.groups.values()
        scorers = [group for group in groups if all(a.action[0] > 0.3 for a in group.agents)]
        if scorers:
            winner = scorers[self.rng.integers(len(scorers))]
            for group in groups:
                group.add_reward(1 - self.step_count / self.length if group is winner else -1)
            self.end_episode(interrupted=False)


class WallJump(GoalArea):
    """As WallJumpAgent.cs: each episode selects a behavior through SetModel."""

    def __init__(self, academy, length=None):
        super().__init__(academy, ["SmallWallJump?team=0"], length=length)

    def reset(self):
        super().reset()
        if self.agents[0].action:
            self.agents[0].set_model(f"{self.rng.choice(['Small', 'Big'])}WallJump?team=0")


class Tennis(Area):
    """tennis_sim as two agents, with 27 observations in two sensors."""

    def __init__(self, academy, max_steps=None, teams=(0, 1)):
        self.tennis = SimulatedTennis(academy.seed, max_steps)
        self.agents = [
            Agent(academy, f"Tennis?team={team}", lambda i=i: [self.obs[i], np.zeros(3)])
            for i, team in enumerate(teams)
        ]
        self.reset()

    def reset(self):
        self.tennis.reset()
        self.obs = self.tennis.observe()

    def step(self):
        actions = [agent.action[:2] for agent in self.agents]
        self.obs, rewards, terminated, truncated = self.tennis.step(actions)
        for agent, reward in zip(self.agents, rewards, strict=True):
            agent.reward += reward
        if terminated or truncated:
            for agent in reversed(self.agents):
                agent.end_episode(interrupted=not terminated)
            self.reset()


class Camera(Ball):
    def __init__(self, academy):
        super().__init__(academy)
        self.agent.observe = lambda: [np.zeros((1, 1, 3))]


def decode_engine_configuration(data):
    """Return the time scale, the capture frame rate and the target frame rate as text."""
    values = {}
    while data:  # A 16-byte channel id, a length, a ConfigurationType and a value.
        length, key = struct.unpack_from("<ii", data, 16)
        [values[key]] = struct.unpack_from("<f" if key == 2 else "<i", data, 24)
        data = data[20 + length :]
    return f"{values.get(2)} {values.get(4)} {values.get(3)}"


def run_api_v1(
    scene="Pair",
    area_count=1,
    replicator=False,
    action_spec="continuous",
    version="1.5.0",
    decision_period=1,
    stats_count=0,
    fault=None,
    fault_at=None,
    **area_options,
):
    """A Release build. `scene` names the class of its areas, or is a list with one name per area.

    As in TrainingAreaReplicator.cs, a `replicator` replaces `area_count` with Python's num_areas,
    and the base area exists even if that is 0.
    """
    service = "UnityToExternalProto"
    communicator = Communicator("--mlagents-port", service, "UnityMessageProto", fault, fault_at)
    reply = communicator.exchange(rl_initialization_output={"communication_version": version})
    parameters = reply.rl_initialization_input
    assert parameters.communication_version.startswith("1.")
    assert parameters.capabilities.multiAgentGroups
    rl_input = communicator.exchange().rl_input
    assert rl_input.command == RESET_COMMAND
    get_record_path("speed").write_text(decode_engine_configuration(rl_input.side_channel))
    academy = Academy(
        communicator, parameters.seed, decision_period, ACTION_SPECS[action_spec], stats_count
    )
    if replicator:
        area_count = max(parameters.num_areas, 1)
    class_names = [scene] * area_count if isinstance(scene, str) else scene
    areas = [globals()[name](academy, **area_options) for name in class_names]
    while True:
        academy.tick(areas)
