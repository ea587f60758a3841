"""Gymnasium and PettingZoo environments as a VectorEnv, in this process or in workers."""
