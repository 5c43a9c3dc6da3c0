"""Settings, the config spec, the tables and every state transition. All SQL is here."""
