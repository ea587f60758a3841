"""Converts files of earlier format versions to the current one. docs/files.md lists the effects."""

import json

import numpy as np

from ..core.maddpg import Maddpg
from ..core.replay import NO_INDEX, Transitions, get_field_sizes
from ..core.state import StateDict, add_prefix, select_prefix
from ..values import Settings, format_value

SETTINGS_REMOVED_IN_FORMAT_4 = (
    "candidates", "reward_peak", "popart", "target_noise", "random_until", "final_random",
    "action_masks", "final_update_every", "settle_steps", "final_noise",
)  # fmt: skip
SETTINGS_ADDED_IN_FORMAT_5: Settings = {  # With the values that earlier runs trained with.
    "updates_per_episode": None,
    "actor_hidden": None,
    "action_scale": 1.0,
    "noise_decay": 1.0,
    "penalty_decay": 2.0,
    "bootstrap_timeouts": True,
}
KEYS_REMOVED_IN_FORMAT_5 = (
    "mastery.", "trainer.mastery.", "pauses.", "paused_at",
    "learning_steps", "trainer.learning_steps",
)  # fmt: skip


def migrate_settings(stored: Settings) -> Settings:
    """Migrate the content of a config.json. A file without `versions` was typed, and is kept."""
    if "versions" not in stored:
        return stored
    version = stored.get("format", 1)
    if version < 4:
        stored = migrate_settings_to_format_4(stored)
    if version < 5:
        stored = SETTINGS_ADDED_IN_FORMAT_5 | stored
    if version == 4 and "not_chosen" in stored:  # So that `--config` resolves these anew too.
        added = [
            f"{name}={format_value(value)}" for name, value in SETTINGS_ADDED_IN_FORMAT_5.items()
        ]
        stored["not_chosen"] = [*stored["not_chosen"], *added]
    return stored


def migrate_settings_to_format_4(stored: Settings) -> Settings:
    kept = {name: stored[name] for name in stored if name not in SETTINGS_REMOVED_IN_FORMAT_4}
    return {
        "target": None,
        "max_steps": 300_000,
        **kept,
        "layer_norm": False,
        "weight_decay": 0,
        "noise_memory": 0,
        "update_every": stored["final_update_every"],
        "noise": stored["noise" if stored["lr_decay"] else "final_noise"],
        "action_penalty": 10 * stored["action_penalty"],  # It is now scaled by |dQ/da|, about 0.1.
    }


def migrate_header(stored: StateDict) -> StateDict:
    """Parse `config` and `agents`, which formats 1 and 2 keep in one JSON text, `state`."""
    if stored["format"] < 3:
        scalars = json.loads(stored["state"].item())
        stored = stored | {"agents": np.array(scalars["seats"])}
        settings = scalars["config"]
    else:
        settings = json.loads(stored["config"].item())
    return stored | {"config": {"format": stored["format"], "versions": {}} | settings}


def migrate_state(stored: StateDict, maddpg: Maddpg, initial_state: StateDict) -> StateDict:
    """Migrate a checkpoint.npz or learners.npz. `initial_state` supplies the keys added since."""
    state = stored
    if stored["format"] < 3:
        state = migrate_to_format_3(state, maddpg)
    if stored["format"] < 4:
        state = migrate_to_format_4(state, len(maddpg.agents), initial_state)
    if stored["format"] < 5:
        state = migrate_to_format_5(state, maddpg)
    return state


def migrate_to_format_5(old: StateDict, maddpg: Maddpg) -> StateDict:
    """Drop the state of paused learning, and store the replay buffer by field."""
    new = {key: old[key] for key in old if not key.startswith(KEYS_REMOVED_IN_FORMAT_5)}
    if "trainer.replay.filled" not in old:  # learners.npz has only the networks.
        return new
    new["tested_at"] = old["trainer.steps"]  # It did not count the steps of pauses.
    # A run without an explicit length ended once 100 episodes of one pause had held its target.
    mastery = select_prefix("mastery.", old) | select_prefix("trainer.mastery.", old)
    has_held_target = bool(mastery) and mastery["paused"] and mastery["played"] >= 100
    has_explicit_length = old["config"]["steps"] or old["config"].get("episodes")
    new["target_reached"] = bool(has_held_target and not has_explicit_length)

    rows = new.pop("trainer.replay.filled")
    row_count = len(rows)
    oldest_index = int(old["trainer.replay.added"]) % max(row_count, 1)
    boundaries = np.cumsum(get_field_sizes(maddpg.agents))[:-1]
    fields = Transitions(*np.split(np.roll(rows, -oldest_index, axis=0), boundaries, axis=1))
    pending = old["trainer.replay.open_rows"]
    replay = fields._asdict() | {
        "observations": np.stack([fields.obs, fields.next_obs], 1).reshape(-1, fields.obs.shape[1]),
        "obs": 2 * np.arange(row_count),
        "next_obs": 2 * np.arange(row_count) + 1,
        "added": row_count,
        "observation_count": 2 * row_count,
        "open_rows": np.where(pending < 0, NO_INDEX, (pending - oldest_index) % max(row_count, 1)),
    }
    return new | add_prefix("trainer.replay.", replay)


def migrate_to_format_4(old: StateDict, agent_count: int, initial_state: StateDict) -> StateDict:
    new = dict(initial_state)
    for key, value in old.items():
        if key != "trainer.actions" and not key.endswith(".largest_reward"):
            new[key] = value
    for key in [key for key in new if key.endswith("values.variance")]:
        scale = new[key.replace("variance", "scale")]
        new[key] = new[key] or np.square(scale)  # A run without PopArt stored no variance.
    if "tests.values" in old:
        evaluations = np.reshape(old["tests.values"], (-1, 8 + agent_count))
        new["tests.values"] = np.insert(evaluations, 6, np.nan, axis=1)  # The column `earned`.
    return new


def migrate_to_format_3(old: StateDict, maddpg: Maddpg) -> StateDict:
    scalars = json.loads(old["state"].item())
    evaluations = np.reshape(scalars["diagnostics"], (-1, 8))
    unknown_returns = np.full((len(evaluations), len(scalars["seats"])), np.nan)
    return {
        "config": old["config"],
        "seconds": scalars["seconds"],
        "tests.values": np.hstack([evaluations, unknown_returns]),
        "episodes.running": old["running"],
        "episodes.log.values": old["episodes"],
        "trainer.steps": scalars["steps"],
        "trainer.updates_due": scalars["owed"],
        "trainer.rng_state": json.dumps(scalars["generator"]),
        "trainer.obs": old["obs"],
        "trainer.replay.added": scalars["added"],
        "trainer.replay.filled": old["replay"],
        "trainer.replay.open_rows": old["growing"],
        **add_prefix("trainer.maddpg.", migrate_learners_to_format_3(old, scalars, maddpg)),
        **{key: old[key] for key in old if key.startswith("env.")},
    }


def migrate_learners_to_format_3(old: StateDict, scalars: Settings, maddpg: Maddpg) -> StateDict:
    obs_size = old["obs"].shape[1]
    update_count = scalars["updates"]
    mean = old["centre"][:obs_size]
    inverse_std = old["gain"][:obs_size]
    reward_scales = old["gain"][obs_size + old["actions"].shape[1] :]
    # The normalization was fixed after the warm-up. It becomes the statistics of all stored steps.
    count = np.full(obs_size, float(scalars["added"] if update_count else 0))
    std = 1 / inverse_std.astype(float)
    statistics = [count, mean, count * std**2, mean - std, mean + std]
    new = {
        "updates": update_count,
        "normalizer.centre": mean,
        "normalizer.gain": inverse_std,
        "normalizer.statistics": np.column_stack(statistics),
    }
    width = scalars["config"]["hidden"][0]
    for i, learner in enumerate(maddpg.learners):
        state = {
            "values.scale": 1 / float(reward_scales[learner.group[0]]),
            "values.batches": update_count,
        }
        builder = learner.batch_builder
        # Shared networks had no agent ID as an input. Zero weights for it preserve their outputs.
        id_weights = np.zeros(builder.group_columns.one_hot.shape[1] * width)
        for network, input_size in [("actor", builder.obs_size), ("critic", builder.context_size)]:
            index = input_size * width - len(id_weights)
            for old_suffix, key in [
                ("weights", f"{network}.weights"),
                ("target", f"target_{network}.weights"),
                ("mean", f"{network}_adam.mean"),
                ("square", f"{network}_adam.square"),
            ]:
                state[key] = np.insert(old[f"{network}{i}_{old_suffix}"], index, id_weights)
            state[f"{network}_adam.steps"] = update_count
        new |= add_prefix(f"learners.{i}.", state)
    return new
