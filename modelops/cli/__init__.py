"""The command line: parse, call one operation, print. Commands import their operation when they run."""
