"""How each family sees: its tower's sizes, and how a picture is resized and cut for it."""
