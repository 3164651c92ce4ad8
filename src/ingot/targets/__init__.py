"""Targets print, compile and load one kernel. Each is imported only when it is used."""
