"""What a chat model forgets on a narrow task, under Retain and under what a user would try instead."""
