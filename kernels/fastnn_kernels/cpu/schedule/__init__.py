"""From a graph to a table of instructions: its buffers, what is fused, and where a team waits. Nothing is compiled."""
