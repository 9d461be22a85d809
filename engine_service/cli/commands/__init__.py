"""The commands. One that is declared here with `@click.command("NAME")` needs no other entry."""
