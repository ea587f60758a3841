"""The physics and rules of Udacity's build of Unity's Tennis, and a compiled rollout.

x runs along the court and y points up. A racket's local coordinates are (SIGN * x, y), in which
its own half is negative and the net lies towards +x.
"""

import math

import numpy as np

from .jit import compiled, compiled_helper

RIGHT, LEFT, BALL, GROUND = 0, 1, 2, 3  # Body indices. RIGHT and LEFT also index the agents.
NO_RACKET = -1
SIGN = (-1.0, 1.0)
INVERSE_MASS = (1 / 4, 1 / 4, 1 / 0.75, 0.0)

DT, TICKS_PER_STEP, MAX_TICKS = 0.02, 5, 5000
MAX_EPISODE_STEPS = MAX_TICKS // TICKS_PER_STEP + 1
GRAVITY = 9.81
RUN_SPEED, JUMP_SPEED, MAX_BALL_SPEED = 30.0, 7.0, 9.0
FLOOR, WALL, NET_TOP, NET_HALF_WIDTH, PLANE_TOP = -3.25, 12.27, -1.0, 0.05, 9.0
BALL_RADIUS = 0.5
CONTACT_OFFSET, BOUNCE_THRESHOLD, DEPENETRATION_RATE, SOLVER_ITERATIONS = 0.02, 2.0, 0.8, 12

# A racket is a box whose face has the normal (COS, SIN), centered SETBACK behind its position.
COS, SIN = math.cos(math.radians(55)), math.sin(math.radians(55))
SETBACK, HALF_DEPTH, HALF_LENGTH = 0.5, 0.55, 0.9375
EXTENT_BACK = (SETBACK + HALF_DEPTH) * COS + HALF_LENGTH * SIN
EXTENT_DOWN = (SETBACK + HALF_DEPTH) * SIN + HALF_LENGTH * COS

FRAME_SIZE, OBS_SIZE = 8, 24
COURT = np.dtype(  # Checkpoints store this record, including its field names.
    [
        ("x", "f8", 4), ("y", "f8", 4), ("vx", "f8", 4), ("vy", "f8", 4),  # By body index.
        ("move", "f8", 2), ("jump", "f8", 2),  # The current actions.
        ("reward", "f8", 2),
        ("generator", "i8", 4),  # The RNG state: four 32-bit words.
        ("marker", "i8"),  # The last hitter.
        ("ticks", "i8"),  # Since the rackets were spawned.
        ("hits", "i8"),  # Since the serve. For rendering only.
        ("path", "f8", (TICKS_PER_STEP, 3, 2)),  # Positions after each tick. For rendering only.
        ("frames", "f4", (2, OBS_SIZE)),  # The observations.
        ("touching", "u1", 2), ("over_net", "?"), ("lost", "?"), ("started", "?"),
    ],
    align=True,
)  # fmt: skip
CONTACT = np.dtype(
    [
        ("first", "i8"), ("second", "i8"),  # Body indices.
        ("nx", "f8"), ("ny", "f8"),  # The normal, from second to first.
        ("min_velocity", "f8", 2),  # Of separation: during the position update, and after it.
        ("impulse", "f8"),
    ]
)  # fmt: skip
MAX_CONTACTS = 6


@compiled_helper
def next_random_uint32(court: np.void) -> int:
    """Advance Unity's xorshift128 generator."""
    words = court["generator"]
    t = (words[0] ^ (words[0] << 11)) & 0xFFFFFFFF
    for i in range(3):
        words[i] = words[i + 1]
    words[3] = words[3] ^ (words[3] >> 19) ^ t ^ (t >> 8)
    return words[3]


@compiled_helper
def spawn_body(court: np.void, body: int) -> None:
    """Place a body at rest 6 to 8 units from the net. The ball's side is random."""
    distance = 8 - 2 * (next_random_uint32(court) & 0x7FFFFF) / 0x7FFFFF
    court["vx"][body] = court["vy"][body] = 0.0
    if body == BALL:
        court["x"][body] = distance if next_random_uint32(court) & 1 else -distance
        court["y"][body] = 6.0
        court["marker"] = NO_RACKET
        court["hits"] = 0
    else:
        court["x"][body] = -SIGN[body] * distance
        court["y"][body] = -1.5
        court["move"][body] = court["jump"][body] = 0.0
        for i in range(OBS_SIZE):
            court["frames"][body, i] = 0.0
        court["ticks"] = 0


@compiled_helper
def record_frame(court: np.void) -> None:
    """Append a frame to each racket's observation, and drop the oldest."""
    for racket in range(2):
        obs = court["frames"][racket]
        for i in range(OBS_SIZE - FRAME_SIZE):
            obs[i] = obs[i + FRAME_SIZE]
        for start, body in ((OBS_SIZE - FRAME_SIZE, racket), (OBS_SIZE - FRAME_SIZE // 2, BALL)):
            obs[start] = SIGN[racket] * court["x"][body]
            obs[start + 1] = court["y"][body]
            # The build reports the racket's velocity in place of the ball's.
            obs[start + 2] = SIGN[racket] * court["vx"][racket]
            obs[start + 3] = court["vy"][racket]


@compiled_helper
def get_ball_contact(court: np.void, racket: int) -> tuple[float, float, float]:
    """Return the gap between the racket and the ball, and the normal from racket to ball."""
    dx = SIGN[racket] * (court["x"][BALL] - court["x"][racket])
    dy = court["y"][BALL] - court["y"][racket]
    depth, length = dx * COS + dy * SIN + SETBACK, dy * COS - dx * SIN  # Along the box's axes.
    face_gap, end_gap = abs(depth) - HALF_DEPTH, abs(length) - HALF_LENGTH
    if face_gap > 0 and end_gap > 0:  # The nearest point is a corner.
        distance = math.sqrt(face_gap * face_gap + end_gap * end_gap)
        n_depth, n_length = face_gap / distance, end_gap / distance
    elif face_gap > end_gap:
        distance, n_depth, n_length = face_gap, 1.0, 0.0
    else:
        distance, n_depth, n_length = end_gap, 0.0, 1.0
    n_depth, n_length = math.copysign(n_depth, depth), math.copysign(n_length, length)
    nx, ny = n_depth * COS - n_length * SIN, n_depth * SIN + n_length * COS
    return distance - BALL_RADIUS, SIGN[racket] * nx, ny


@compiled_helper
def get_separation_velocity(court: np.void, contact: np.void) -> float:
    vx, vy, first, second = court["vx"], court["vy"], contact["first"], contact["second"]
    return (vx[first] - vx[second]) * contact["nx"] + (vy[first] - vy[second]) * contact["ny"]


@compiled_helper
def find_contacts(court: np.void, contacts: np.ndarray) -> int:
    """Write the contacts to the start of `contacts`, and return their count."""
    count = 0
    for racket in range(LEFT, RIGHT - 1, -1):
        sign = SIGN[racket]
        for obstacle in range(3):  # The ball, the floor and the wall.
            first, second = racket, GROUND
            if obstacle == 0:
                first, second = BALL, racket
                gap, nx, ny = get_ball_contact(court, racket)
            elif obstacle == 1:
                gap, nx, ny = court["y"][racket] - EXTENT_DOWN - FLOOR, 0.0, 1.0
            else:
                gap, nx, ny = sign * court["x"][racket] - EXTENT_BACK + WALL, sign, 0.0
            if gap < CONTACT_OFFSET:
                contact = contacts[count]
                count += 1
                contact["first"], contact["second"] = first, second
                contact["nx"], contact["ny"], contact["impulse"] = nx, ny, 0.0
                approach = -get_separation_velocity(court, contact)
                depenetration = -DEPENETRATION_RATE * gap / DT
                bounces = first == BALL and approach > BOUNCE_THRESHOLD and approach > gap / DT
                contact["min_velocity"][0] = approach if bounces else depenetration
                contact["min_velocity"][1] = approach if bounces else min(0.0, depenetration)
    return count


@compiled_helper
def solve_contacts(court: np.void, contacts: np.ndarray, count: int, phase: int) -> None:
    """Apply impulses until every contact separates at min_velocity[phase] or faster."""
    for _ in range(SOLVER_ITERATIONS):
        converged = True
        for i in range(count):
            contact = contacts[i]
            first, second = contact["first"], contact["second"]
            error = contact["min_velocity"][phase] - get_separation_velocity(court, contact)
            impulse = max(error / (INVERSE_MASS[first] + INVERSE_MASS[second]), -contact["impulse"])
            contact["impulse"] += impulse
            court["vx"][first] += impulse * contact["nx"] * INVERSE_MASS[first]
            court["vy"][first] += impulse * contact["ny"] * INVERSE_MASS[first]
            court["vx"][second] -= impulse * contact["nx"] * INVERSE_MASS[second]
            court["vy"][second] -= impulse * contact["ny"] * INVERSE_MASS[second]
            converged &= impulse == 0
        if converged:
            break


@compiled_helper
def apply_rules(court: np.void, x: float, y: float, contacts: np.ndarray, count: int) -> None:
    """Assign rewards from the ball's position (x, y) and the contacts at the start of the tick."""
    responsible_racket = LEFT if court["marker"] == LEFT else RIGHT
    net_dx, net_dy = max(abs(x) - NET_HALF_WIDTH, 0.0), max(y - NET_TOP, 0.0)
    loser = NO_RACKET
    if y < -2.73:  # The ball hit the floor.
        loser = LEFT if x < 0 else RIGHT
    elif abs(x) > 11.75 or net_dx * net_dx + net_dy * net_dy < 0.52 * 0.52:  # A wall or the net.
        loser = responsible_racket
    plane_dy = max(max(NET_TOP - y, y - PLANE_TOP), 0.0)
    over_net = x * x + plane_dy * plane_dy < BALL_RADIUS * BALL_RADIUS
    if court["over_net"] and not over_net:
        court["reward"][responsible_racket] += 0.1
        court["marker"] = LEFT  # The build does this regardless of which racket hit the ball.
    court["over_net"] = over_net
    for racket in range(LEFT, RIGHT - 1, -1):
        touching = False
        for i in range(count):
            touching |= contacts[i]["second"] == racket
        if touching and not court["touching"][racket]:
            court["marker"] = racket
            court["hits"] += 1
        court["touching"][racket] = touching
    if loser != NO_RACKET:
        court["reward"][loser] -= 0.01
        court["reward"][1 - loser] = 0.0
        court["lost"] = True
        spawn_body(court, BALL)


@compiled_helper
def simulate_tick(court: np.void, contacts: np.ndarray) -> None:
    x, y, vx, vy = court["x"], court["y"], court["vx"], court["vy"]
    for racket in range(2):
        if court["jump"][racket] > 0.5 and y[racket] < -1.5:
            vy[racket] = JUMP_SPEED
        vx[racket] = RUN_SPEED * SIGN[racket] * court["move"][racket]
        if SIGN[racket] * x[racket] > -1:  # A racket stays 1 unit away from the net.
            x[racket] = -SIGN[racket]
    vx[BALL] = min(max(vx[BALL], -MAX_BALL_SPEED), MAX_BALL_SPEED)
    vy[BALL] = min(max(vy[BALL], -MAX_BALL_SPEED), MAX_BALL_SPEED)
    court["ticks"] += 1
    for body in range(3):
        vy[body] -= GRAVITY * DT
    ball_x, ball_y = x[BALL], y[BALL]
    count = find_contacts(court, contacts)
    for phase in range(2):
        solve_contacts(court, contacts, count, phase)
        if phase == 0:
            for body in range(3):
                x[body] += vx[body] * DT
                y[body] += vy[body] * DT
    apply_rules(court, ball_x, ball_y, contacts, count)


@compiled
def reset_courts(courts: np.ndarray, mask: np.ndarray, contacts: np.ndarray) -> None:
    """Start an episode on the courts where `mask` is true. A ball in flight keeps its state."""
    for i in range(len(courts)):
        court = courts[i]
        if mask[i]:
            court["lost"] = False
            if court["started"]:
                simulate_tick(court, contacts)
            else:
                spawn_body(court, BALL)
            court["started"] = True
            for _ in range(2 if court["lost"] else 1):
                for racket in range(2):
                    spawn_body(court, racket)
            record_frame(court)


@compiled
def step_courts(
    courts: np.ndarray, actions: np.ndarray, contacts: np.ndarray,
    obs: np.ndarray, rewards: np.ndarray, terminated: np.ndarray, truncated: np.ndarray,
) -> int:  # fmt: skip
    """Apply actions (courts, 2, 2) for five ticks, and fill the last four arrays (courts, 2, ...).

    Return the number of episodes that ended, or -1, with nothing modified, if an action is NaN.
    """
    for i in range(len(courts)):
        for racket in range(2):
            if math.isnan(actions[i, racket, 0]) or math.isnan(actions[i, racket, 1]):
                return -1
    done_count = 0
    for i in range(len(courts)):
        court = courts[i]
        court["lost"] = False
        for racket in range(2):
            court["move"][racket] = min(max(np.float64(actions[i, racket, 0]), -1.0), 1.0)
            court["jump"][racket] = actions[i, racket, 1]
            court["reward"][racket] = 0.0
        for tick in range(TICKS_PER_STEP):
            simulate_tick(court, contacts)
            for body in range(3):
                court["path"][tick, body, 0] = court["x"][body]
                court["path"][tick, body, 1] = court["y"][body]
        # Unlike the build, observe before respawning, so that a truncation can be bootstrapped.
        record_frame(court)
        for racket in range(2):
            for j in range(OBS_SIZE):
                obs[i, racket, j] = court["frames"][racket, j]
            rewards[i, racket] = court["reward"][racket]
            terminated[i, racket] = court["lost"]
            truncated[i, racket] = court["ticks"] > MAX_TICKS
        if court["lost"] or court["ticks"] > MAX_TICKS:
            done_count += 1
            for racket in range(2):
                spawn_body(court, racket)
            record_frame(court)
    return done_count


@compiled_helper
def compute_action(
    parameters: np.ndarray, sizes: np.ndarray, obs: np.ndarray,
    activations: np.ndarray, action: np.ndarray,
) -> None:  # fmt: skip
    """Run an actor of dense ReLU layers with a tanh output, and write the result to `action`.

    `parameters` holds each layer's weights (inputs, outputs) and then its bias, flattened. `sizes`
    has the input size and each layer's width. `activations` (len(sizes), max(sizes)) is a buffer.
    """
    for i in range(OBS_SIZE):
        activations[0, i] = obs[i]
    offset = 0
    for layer in range(1, len(sizes)):
        x, y, width = activations[layer - 1], activations[layer], sizes[layer]
        bias = parameters[offset + sizes[layer - 1] * width :]
        for j in range(width):
            y[j] = bias[j]
        for i in range(sizes[layer - 1]):
            value = x[i]
            if layer == 1 or not value <= 0:  # ReLU, written so that NaN propagates.
                weights = parameters[offset + i * width :]
                for j in range(width):
                    y[j] += value * weights[j]
        offset += (sizes[layer - 1] + 1) * width
    for j in range(2):
        action[j] = math.tanh(np.float64(activations[len(sizes) - 1, j]))


@compiled
def run_episode(
    courts: np.ndarray, contacts: np.ndarray, actors: tuple[tuple[np.ndarray, np.ndarray], ...],
    activations: np.ndarray, actions: np.ndarray, flags: np.ndarray, obs: np.ndarray,
    rewards: np.ndarray,
) -> int:  # fmt: skip
    """Finish the episode of a single court, with the (parameters, sizes) of each racket's actor.

    `obs` holds the current observation; `activations`, `actions` and `flags` are buffers. Fill
    rewards (MAX_EPISODE_STEPS, 1, 2), and return the length, or -1 if an action is NaN.
    """
    for step in range(MAX_EPISODE_STEPS):
        for racket in range(2):
            parameters, sizes = actors[racket]
            compute_action(parameters, sizes, obs[0, racket], activations, actions[0, racket])
        done_count = step_courts(courts, actions, contacts, obs, rewards[step], flags, flags)
        if done_count:
            return step + 1 if done_count > 0 else -1
    return MAX_EPISODE_STEPS
