"""Questions about a traced graph of ATen ops. Nothing here changes one."""
