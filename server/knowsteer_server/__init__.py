"""The server and the `knowsteer` command. Its public surface is its routes and flags."""
