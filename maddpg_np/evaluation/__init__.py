"""Policies outside training: inference, rollouts, baselines, diagnostics and plots."""
