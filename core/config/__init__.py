"""User configuration: settings, policies, judge endpoints and training jobs."""
