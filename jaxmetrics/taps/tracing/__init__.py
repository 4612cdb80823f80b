"""How `collect` gets a state to every tap of a traced program."""
